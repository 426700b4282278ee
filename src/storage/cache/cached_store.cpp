#include "storage/cache/cached_store.hpp"

#include <algorithm>

#include "storage/http/network.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"

namespace headrace::storage::cache {

using namespace std::chrono_literals;

// An access that the cache could not serve when it was planned.
struct CachedStore::Miss {
  Access access;  // its bytes end with the object
  Completion done;
  Clock::time_point begun = Clock::now();

  Extent extent() const { return {access.offset, access.bytes.size()}; }
  std::span<std::byte> bytes_of(Extent within) const {
    return access.bytes.subspan(within.offset - access.offset, within.size);
  }
};

CachedStore::CachedStore(std::unique_ptr<Store> object, std::uint64_t drive, BackendContext context)
    : context_(std::move(context)), object_(std::move(object)), traits_(object_->traits()) {
  traits_.alignment = CacheEntry::block_size;
  traits_.drive = drive;
}

void CachedStore::start(const Access& access, Completion done) {
  const auto miss = std::make_shared<Miss>(Miss{access, std::move(done)});
  miss->access.bytes =
      access.bytes.first(std::min(access.bytes.size(), traits_.size - access.offset));
  queue(miss);
}

std::vector<Reason> CachedStore::fallbacks() {
  LocalCopy* const copy = copy_;
  auto reasons = copy != nullptr ? copy->fallbacks() : std::vector<Reason>();
  const std::lock_guard lock(mutex_);
  reasons.insert(reasons.end(), reasons_.begin(), reasons_.end());
  return reasons;
}

// The entry is opened only now, so that a look at a header does not count as a use of it.
LocalCopy* CachedStore::local() {
  std::call_once(searched_, [&] {
    try {
      if (auto entry = find_entry()) adopt(std::move(*entry));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a miss tries again, and says why
    }
  });
  return copy_;
}

bool CachedStore::is_local(Extent extent) {
  return local() != nullptr && local()->entry().missing(extent).size == 0;
}

void CachedStore::queue(const std::shared_ptr<Miss>& miss) {
  run_cache_step(network(), miss->done, [this, miss] { return serve(miss); });
}

std::optional<Route> CachedStore::serve(const std::shared_ptr<Miss>& miss) {
  if (miss->access.cancel.is_cancelled()) throw cancelled_error("the request");
  std::call_once(admitted_, [&] { admit(miss->access.cancel); });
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
bool CachedStore::wait_for_other(const std::shared_ptr<Miss>& miss) {
  const auto waited = Clock::now() - miss->begun;
  if (waited > std::chrono::seconds(network().settings().retry_seconds)) waits_for_others_ = false;
  if (!waits_for_others_) return false;
  network().client().after(std::clamp<Clock::duration>(waited / 4, 2ms, 50ms),
                           [this, miss] { queue(miss); });
  return true;
}

// Reads the miss's bytes outside `missing` from the cache. Returns false if they are damaged.
bool CachedStore::read_all_but(Extent missing, const Miss& miss) {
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

std::nullopt_t CachedStore::download(const std::shared_ptr<Miss>& miss, Extent missing,
                                     Extent claim) {
  const auto finish = [=, this](const std::exception_ptr& error) {
    // Blocks that have records by now may still be damaged, since nothing has read them.
    const bool overwrites = !miss->access.from_server;
    if (!error) keep(missing.offset, miss->bytes_of(missing), overwrites, miss->access.cancel);
    if (claim.size > 0) local()->entry().release(claim);
    if (error) std::rethrow_exception(error);
    return Route::remote;
  };
  object_->start(
      {Direction::read, missing.offset, miss->bytes_of(missing), missing.size, miss->access.cancel},
      then_cache_step(network(), miss->done, finish));
  return std::nullopt;
}

void CachedStore::keep(std::uint64_t offset, std::span<const std::byte> bytes, bool overwrites,
                       CancelToken cancel) {
  if (!is_filling_) return;
  try {
    const CacheEntry& entry = local()->entry();
    if (overwrites || entry.missing({offset, bytes.size()}).size > 0) entry.put(offset, bytes);
    on_stored(entry, cancel);
  } catch (const Error& error) {
    stop_filling(error);
  }
}

void CachedStore::admit(CancelToken cancel) {
  try {
    const bool is_open = local() != nullptr;
    CacheEntry entry = make_entry();
    if (!is_open) adopt(std::move(entry));
    is_filling_ = true;
    const std::string prefix = object_->remote()->known_prefix();
    keep(0, std::as_bytes(std::span(prefix)), false, cancel);
  } catch (const Error& error) {
    stop_filling(error);
  }
}

void CachedStore::stop_filling(const Error& error) {
  is_filling_ = false;
  waits_for_others_ = false;
  add_fallback(on_failure(error));
}

void CachedStore::add_fallback(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  add_new(reasons_, {reason});
}

void CachedStore::adopt(CacheEntry entry) {
  copy_ = &owned_copy_.emplace(std::move(entry), traits_, context_);
}

}  // namespace headrace::storage::cache
