#include "cached_store.hpp"

#include <algorithm>
#include <atomic>

#include "fail.hpp"
#include "failures.hpp"
#include "object_store.hpp"
#include "stale_entry.hpp"

namespace headrace {
namespace {

using namespace std::chrono_literals;

// An access that the cache could not serve when it was planned.
struct Miss {
  Extent extent;
  std::span<std::byte> bytes;
  RemoteStore::Demand demand;
  Completion done;
  Clock::time_point begun = Clock::now();

  std::span<std::byte> part(Extent within) const {
    return bytes.subspan(within.offset - extent.offset, within.size);
  }
};

class CachedStore final : public ObjectStore {
  // An ending that has the pool go on. The failure passes from thread to thread, and is never
  // shared.
  auto then_on_pool(Completion done, std::function<Route(std::exception_ptr)> step) {
    return [this, done = std::move(done), step = std::move(step)](std::exception_ptr failure,
                                                                  auto...) {
      on_pool(done, [step, held = std::make_shared<std::exception_ptr>(std::move(failure))] {
        return step(std::exchange(*held, nullptr));
      });
    };
  }

 public:
  CachedStore(std::unique_ptr<HttpObject> object, CacheFolder folder, OpenFile open_file)
      : ObjectStore(std::move(object)),
        folder_(std::move(folder)),
        open_file_(std::move(open_file)),
        path_(folder_.path_for(fmt::format("{}\n{}\n{}", link_.target().identity(),
                                           object_->version(), traits_.size))) {
    traits_.alignment = CacheEntry::block_size;
    traits_.drive = folder_.drive();
    if (!remove_if_stale(folder_, path_, *object_)) {
      bypass({ErrorKind::storage, path_.string() + ": holds older bytes, and cannot be removed"});
    }
  }

  bool is_local(Extent extent) override {
    return found() != nullptr && found()->entry().missing(extent).size == 0;
  }
  bool is_cached(Extent extent) override { return copy().file().is_cached(extent); }
  std::optional<Reason> uncached_refusal() override {
    return found() != nullptr ? found()->file().uncached_refusal() : absence();
  }
  void read(std::uint64_t offset, std::span<std::byte> out) override { copy().read(offset, out); }

  void start(const Access& access, Completion done) override {
    const Access whole = copy().whole(access);
    // The drive's queue has one thread, which must not be the one that sums.
    copy().file().start(whole,
                        then_on_pool(std::move(done), [=, this](const std::exception_ptr& failure) {
                          copy().check(whole, failure);
                          return Route::staged;
                        }));
  }

  void perform(const Access& access) override {
    await([&](const IsAbandoned&, const Ending& end) {
      start(access, [end](std::exception_ptr error, Route) { end(std::move(error)); });
    });
  }

  void start(const Access& access, const Demand& demand, Completion done) override {
    const auto bytes =
        access.bytes.first(std::min(access.bytes.size(), traits_.size - access.offset));
    queue(std::make_shared<Miss>(
        Miss{{access.offset, bytes.size()}, bytes, demand, std::move(done)}));
  }

  std::vector<Reason> fallbacks() override {
    const LocalCopy* const local = copy_;
    auto reasons = local != nullptr ? local->file().fallbacks() : std::vector<Reason>();
    const std::lock_guard lock(mutex_);
    reasons.insert(reasons.end(), reasons_.begin(), reasons_.end());
    return reasons;
  }

 private:
  // Runs a step that gives the route when it has ended the access, and else has passed that on.
  void on_pool(const Completion& done, std::function<std::optional<Route>()> step) {
    const auto task = [done, step = std::move(step)] {
      std::exception_ptr error;
      // Not assigned to an outer optional, whose first value GCC 12 loses if the step throws.
      try {
        if (const auto route = step()) done(nullptr, *route);
        return;
      } catch (...) {
        error = std::current_exception();
      }
      done(std::move(error), Route::remote);
    };
    try {
      link_.network().pool().submit(task);
    } catch (const Error&) {
      done(std::current_exception(), Route::remote);
    }
  }

  void queue(const std::shared_ptr<Miss>& miss) {
    on_pool(miss->done, [this, miss] { return serve(miss); });
  }

  std::optional<Route> serve(const std::shared_ptr<Miss>& miss) {
    if (miss->demand.is_abandoned()) throw cancellation();
    std::call_once(admitted_, [&] { admit(); });
    const LocalCopy* const local = copy_;
    if (local == nullptr || miss->demand.insists) return download(miss, miss->extent, {});
    const CacheEntry& entry = local->entry();
    const Extent claim = entry.missing(miss->extent);
    if (claim.size > 0 && !entry.try_claim(claim) && wait_for_other(miss)) return std::nullopt;
    // Another may have ended just before the claim. Damage may have been found meanwhile, too.
    Extent lack = entry.missing(miss->extent);
    if (!read_all_but(lack, *miss)) lack = miss->extent;
    if (lack.size > 0) return download(miss, lack, claim);
    if (claim.size > 0) entry.release(claim);
    return Route::cached;
  }

  // False if it is not worth waiting. The other may have been stopped, and would then hold up all.
  bool wait_for_other(const std::shared_ptr<Miss>& miss) {
    const auto waited = Clock::now() - miss->begun;
    if (waited > std::chrono::seconds(link_.network().settings().retry_seconds))
      is_patient_ = false;
    if (!is_patient_) return false;
    link_.network().client().after(std::clamp<Clock::duration>(waited / 4, 2ms, 50ms),
                                   [this, miss] { queue(miss); });
    return true;
  }

  bool read_all_but(Extent lack, const Miss& miss) {
    const Extent whole = miss.extent;
    if (lack.size == 0) lack.offset = whole.end();
    try {
      for (const Extent part : {Extent{whole.offset, lack.offset - whole.offset},
                                Extent{lack.end(), whole.end() - lack.end()}}) {
        copy().read(part.offset, miss.part(part));
      }
      return true;
    } catch (const Refusal& refusal) {
      note(refusal.reason());
      return false;
    }
  }

  std::nullopt_t download(const std::shared_ptr<Miss>& miss, Extent lack, Extent claim) {
    object_->start(lack.offset, miss->part(lack), miss->demand.is_abandoned,
                   then_on_pool(miss->done, [=, this](const std::exception_ptr& error) {
                     if (!error) keep(lack.offset, miss->part(lack));
                     if (claim.size > 0) copy().entry().release(claim);
                     if (error) std::rethrow_exception(error);
                     return Route::remote;
                   }));
    return std::nullopt;
  }

  void keep(std::uint64_t offset, std::span<const std::byte> bytes) {
    try {
      if (is_filling_) copy().entry().put(offset, bytes);
    } catch (const Error& error) {
      stop_filling(error);
    }
  }

  void admit() {
    try {
      const bool is_open = found() != nullptr;
      CacheEntry entry = folder_.admit(path_, {traits_.name, traits_.size});
      if (!is_open) adopt(std::move(entry));
      is_filling_ = true;
      const std::string beginning = object_->beginning();
      keep(0, std::as_bytes(std::span(beginning)));
    } catch (const Error& error) {
      stop_filling(error);
    }
  }

  // Makes this store neither read nor fill the entry.
  void bypass(const Error& cause) {
    std::call_once(searched_, [] {});
    std::call_once(admitted_, [&] { stop_filling(cause); });
  }

  void stop_filling(const Error& error) {
    is_filling_ = false;
    is_patient_ = false;
    const int code = error.system_error();
    const bool is_full = code == ENOSPC || code == EDQUOT || code == EFBIG;
    const char* remedy = code == EMFILE ? "" : "Check the option 'cache_dir'.";
    note({is_full ? "cache_full" : "cache_unusable",
          fmt::format("{} is not kept in the cache: {}.", traits_.name, error.what()),
          is_full ? "Free some space, or raise the option 'cache_size'." : remedy});
  }

  void note(const Reason& reason) {
    const std::lock_guard lock(mutex_);
    add_new(reasons_, {reason});
  }

  // Not before data is read, so that a look at a header does not count as a use.
  const LocalCopy* found() {
    std::call_once(searched_, [&] {
      try {
        if (auto entry = CacheEntry::open(path_, traits_.size)) adopt(std::move(*entry));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a miss tries again, and says why
      }
    });
    return copy_;
  }

  const LocalCopy& copy() {
    if (found() == nullptr) refuse();
    return *copy_;
  }

  void adopt(CacheEntry entry) {
    copy_ = &owned_copy_.emplace(std::move(entry), traits_, open_file_);
  }

  const CacheFolder folder_;
  const OpenFile open_file_;
  const std::filesystem::path path_;
  std::once_flag searched_;
  std::once_flag admitted_;
  std::optional<LocalCopy> owned_copy_;
  std::atomic<const LocalCopy*> copy_ = nullptr;
  std::atomic<bool> is_filling_ = false;
  std::atomic<bool> is_patient_ = true;
  std::mutex mutex_;  // guards the next
  std::vector<Reason> reasons_;
};

}  // namespace

std::unique_ptr<Store> open_cached_store(std::unique_ptr<HttpObject> object, CacheFolder folder,
                                         OpenFile open_file) {
  return std::make_unique<CachedStore>(std::move(object), std::move(folder), std::move(open_file));
}

}  // namespace headrace
