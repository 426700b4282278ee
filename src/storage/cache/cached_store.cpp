#include "storage/cache/cached_store.hpp"

#include <algorithm>
#include <atomic>

#include "storage/cache/local_copy.hpp"
#include "storage/http/network.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"

namespace headrace::storage::cache {
namespace {

using namespace std::chrono_literals;

bool has_same_prefix(const CacheEntry& entry, const std::string& prefix) {
  const auto bytes = std::as_bytes(std::span(prefix));
  for (std::uint64_t at = 0; at < bytes.size(); at += CacheEntry::block_size) {
    if (entry.differs(at, bytes.subspan(at, std::min(CacheEntry::block_size, bytes.size() - at))))
      return false;
  }
  return true;
}

// The samples are the ends of blocks, evenly spread over those that the entry holds.
bool has_same_samples(const CacheEntry& entry, Store& object) {
  constexpr std::size_t max_compared_blocks = 32;
  const std::vector<std::uint64_t> blocks = entry.held_blocks();
  const std::size_t count = std::min(max_compared_blocks, blocks.size());
  std::atomic<bool> is_same = true;
  parallel_for(count, [&](std::size_t i) {
    const std::uint64_t start =
        blocks[(i + 1) * blocks.size() / count - 1] * CacheEntry::block_size;
    const std::uint64_t end = std::min(start + CacheEntry::block_size, object.traits().size);
    std::vector<std::byte> sample(std::min(4 * KiB, end - start));
    object.read(end - sample.size(), sample);
    if (entry.differs(end - sample.size(), sample)) is_same = false;
  });
  return is_same;
}

// An access that the cache could not serve when it was planned.
struct Miss {
  Access access;  // its bytes end with the object
  Completion done;
  Clock::time_point begun = Clock::now();

  Extent extent() const { return {access.offset, access.bytes.size()}; }
  std::span<std::byte> bytes_of(Extent within) const {
    return access.bytes.subspan(within.offset - access.offset, within.size);
  }
};

// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class CachedStore final : public Store, public RemoteStore {
 public:
  CachedStore(std::unique_ptr<Store> object, const CacheKey& key, CacheFolder folder,
              BackendContext context)
      : context_(std::move(context)),
        object_(std::move(object)),
        traits_(object_->traits()),
        folder_(std::move(folder)),
        path_(folder_.path_for(
            fmt::format("{}\n{}\n{}", key.identity, traits_.version, traits_.size))) {
    traits_.alignment = CacheEntry::block_size;
    traits_.drive = folder_.drive();
    if (!remove_if_stale(key))
      disable({ErrorKind::storage, path_.string() + ": holds older bytes, and cannot be removed"});
  }

  const StoreTraits& traits() const override { return traits_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override { object_->read(offset, out); }

  void start(const Access& access, Completion done) override {
    const auto miss = std::make_shared<Miss>(Miss{access, std::move(done)});
    miss->access.bytes =
        access.bytes.first(std::min(access.bytes.size(), traits_.size - access.offset));
    queue(miss);
  }

  std::vector<Reason> fallbacks() override {
    LocalCopy* const copy = copy_;
    auto reasons = copy != nullptr ? copy->fallbacks() : std::vector<Reason>();
    const std::lock_guard lock(mutex_);
    reasons.insert(reasons.end(), reasons_.begin(), reasons_.end());
    return reasons;
  }

  // The entry is opened only now, so that a look at a header does not count as a use of it.
  LocalCopy* local() override {
    std::call_once(searched_, [&] {
      try {
        if (auto entry = CacheEntry::open(path_, traits_.size)) adopt(std::move(*entry));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a miss tries again, and says why
      }
    });
    return copy_;
  }

  RemoteStore* remote() override { return this; }
  std::uint64_t server() const override { return object_->remote()->server(); }
  unsigned depth() const override { return object_->remote()->depth(); }
  bool is_local(Extent extent) override {
    return local() != nullptr && local()->entry().missing(extent).size == 0;
  }

 private:
  http::Network& network() const { return *context_.network; }

  // Guards against a server that gives new bytes under an old version. Returns false if the entry
  // differs from the object and cannot be removed.
  bool remove_if_stale(const CacheKey& key) {
    const auto entry = CacheEntry::peek(path_, traits_.size);
    if (!entry) return true;
    const bool is_current = has_same_prefix(*entry, object_->remote()->known_prefix()) &&
                            (!key.has_weak_version || has_same_samples(*entry, *object_));
    return is_current || folder_.remove(*entry);
  }

  void queue(const std::shared_ptr<Miss>& miss) {
    run_cache_step(network(), miss->done, [this, miss] { return serve(miss); });
  }

  std::optional<Route> serve(const std::shared_ptr<Miss>& miss) {
    if (miss->access.cancel.is_cancelled()) throw cancelled_error("the request");
    std::call_once(admitted_, [&] { admit(); });
    const LocalCopy* const copy = copy_;
    if (copy == nullptr || miss->access.from_server) return download(miss, miss->extent(), {});
    const CacheEntry& entry = copy->entry();
    const Extent claim = entry.missing(miss->extent());
    if (claim.size > 0 && !entry.try_claim(claim) && wait_for_other(miss)) return std::nullopt;
    // Another download may have ended just before the claim, or damage may have been found since.
    Extent missing = entry.missing(miss->extent());
    if (!read_all_but(missing, *miss)) missing = miss->extent();
    if (missing.size > 0) return download(miss, missing, claim);
    if (claim.size > 0) entry.release(claim);
    return Route::cached;
  }

  // Retries the miss shortly, while another process downloads its extent. Returns false once that
  // has taken too long: the other process may have been suspended, and would then block all reads.
  bool wait_for_other(const std::shared_ptr<Miss>& miss) {
    const auto waited = Clock::now() - miss->begun;
    if (waited > std::chrono::seconds(network().settings().retry_seconds))
      waits_for_others_ = false;
    if (!waits_for_others_) return false;
    network().client().after(std::clamp<Clock::duration>(waited / 4, 2ms, 50ms),
                             [this, miss] { queue(miss); });
    return true;
  }

  // Reads the miss's bytes outside `missing` from the cache. Returns false if they are damaged.
  bool read_all_but(Extent missing, const Miss& miss) {
    const Extent whole = miss.extent();
    if (missing.size == 0) missing.offset = whole.end();
    try {
      for (const Extent held : {Extent{whole.offset, missing.offset - whole.offset},
                                Extent{missing.end(), whole.end() - missing.end()}}) {
        local()->read(held.offset, miss.bytes_of(held));
      }
      return true;
    } catch (const RouteUnavailable& refusal) {
      add_fallback(refusal.reason());
      return false;
    }
  }

  std::nullopt_t download(const std::shared_ptr<Miss>& miss, Extent missing, Extent claim) {
    const auto finish = [=, this](const std::exception_ptr& error) {
      if (!error) keep(missing.offset, miss->bytes_of(missing));
      if (claim.size > 0) local()->entry().release(claim);
      if (error) std::rethrow_exception(error);
      return Route::remote;
    };
    object_->start({Direction::read, missing.offset, miss->bytes_of(missing), missing.size,
                    miss->access.cancel},
                   then_cache_step(network(), miss->done, finish));
    return std::nullopt;
  }

  void keep(std::uint64_t offset, std::span<const std::byte> bytes) {
    try {
      if (is_filling_) local()->entry().put(offset, bytes);
    } catch (const Error& error) {
      stop_filling(error);
    }
  }

  void admit() {
    try {
      const bool is_open = local() != nullptr;
      CacheEntry entry = folder_.admit(path_, {traits_.name, traits_.size});
      if (!is_open) adopt(std::move(entry));
      is_filling_ = true;
      const std::string prefix = object_->remote()->known_prefix();
      keep(0, std::as_bytes(std::span(prefix)));
    } catch (const Error& error) {
      stop_filling(error);
    }
  }

  // Makes this store neither read nor fill the entry.
  void disable(const Error& cause) {
    std::call_once(searched_, [] {});
    std::call_once(admitted_, [&] { stop_filling(cause); });
  }

  void stop_filling(const Error& error) {
    is_filling_ = false;
    waits_for_others_ = false;
    const bool is_full = error.cause() == ErrorCause::no_space;
    const char* remedy =
        error.cause() == ErrorCause::no_descriptors ? "" : "Check the option 'cache_dir'.";
    add_fallback({is_full ? "cache_full" : "cache_unusable",
                  fmt::format("{} is not kept in the cache: {}.", traits_.name, error.what()),
                  is_full ? "Free some space, or raise the option 'cache_size'." : remedy});
  }

  void add_fallback(const Reason& reason) {
    const std::lock_guard lock(mutex_);
    add_new(reasons_, {reason});
  }

  void adopt(CacheEntry entry) {
    copy_ = &owned_copy_.emplace(std::move(entry), traits_, context_);
  }

  const BackendContext context_;
  const std::unique_ptr<Store> object_;
  StoreTraits traits_;
  const CacheFolder folder_;
  const std::filesystem::path path_;
  std::once_flag searched_;
  std::once_flag admitted_;
  std::optional<LocalCopy> owned_copy_;
  std::atomic<LocalCopy*> copy_ = nullptr;
  std::atomic<bool> is_filling_ = false;
  std::atomic<bool> waits_for_others_ = true;
  std::mutex mutex_;  // guards reasons_
  std::vector<Reason> reasons_;
};

}  // namespace

std::unique_ptr<Store> with_node_cache(std::unique_ptr<Store> object, const CacheFolder& folder,
                                       const BackendContext& context) {
  const auto key = object->remote() != nullptr ? object->remote()->cache_key() : std::nullopt;
  if (!key) return object;
  return std::make_unique<CachedStore>(std::move(object), *key, folder, context);
}

}  // namespace headrace::storage::cache
