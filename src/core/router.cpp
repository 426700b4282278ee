#include "router.hpp"

#include <algorithm>

#include "fail.hpp"

namespace headrace {
namespace {

[[noreturn]] void refuse(const Store& store, Route route, const Reason& reason) {
  fail(ErrorKind::route, "{}: the required route '{}' is not available. {}", store.traits().name,
       to_string(route), Refusal(reason).what());
}

}  // namespace

Router::Router(Device& device, const Sizing& sizing, const Terms& terms, Tally& tally)
    : device_(device), sizing_(sizing), terms_(terms), tally_(tally) {
  if (terms.require == Route::compat || terms.require == Route::unconfirmed) {
    fail(ErrorKind::argument, "the route '{}' is an outcome, and cannot be required",
         to_string(*terms.require));
  }
  tally_.used(to_string(device.traits().id), sizing.threads);
  for (const Reason& reason : sizing.fallbacks) tally_.fallback(reason);
}

std::optional<Reason> Router::direct_refusal(Store& store) const {
  if (!device_.traits().id.is_host()) return store.direct().known_refusal(terms_.direction);
  return Reason{"host_memory", "The bytes are in host memory, and DMA reaches only a GPU.", ""};
}

void Router::admit(Store& store) {
  const auto require = terms_.require;
  auto refusal = direct_refusal(store);
  if (require == Route::direct) {
    if (!refusal) refusal = store.direct().prove(device_, terms_.direction, true);
    if (refusal) refuse(store, Route::direct, *refusal);
    return;
  }
  if (require && !refusal) refusal = {"other_route_required", "Another route was required.", ""};
  if (refusal) tally_.not_direct(*refusal);
  direct_.emplace(&store, refusal ? Direct::refused : Direct::untried);

  if (require == Route::staged) {
    if (const auto reason = store.uncached_refusal()) refuse(store, Route::staged, *reason);
  } else if (require == Route::mapped && terms_.direction == Direction::write) {
    refuse(store, Route::mapped, {"", "It serves only reads.", ""});
  }
}

Route Router::choose(Store& store, Extent extent) {
  if (terms_.require) return *terms_.require;
  // The page cache takes a small write far sooner than a drive does.
  const bool is_cached =
      (terms_.direction == Direction::write && extent.size < sizing_.least_large_range()) ||
      store.is_cached(extent);
  if (goes_direct(store, extent, is_cached)) return Route::direct;
  if (is_cached) return through_cache(store, extent);
  const auto refusal = store.uncached_refusal();
  if (!refusal) return Route::staged;
  tally_.fallback(*refusal);
  return Route::cached;
}

bool Router::goes_direct(Store& store, Extent extent, bool is_cached) {
  Direct& state = direct_.at(&store);
  if (state == Direct::refused) return false;
  if (extent.size < sizing_.least_large_range() && !sizing_.force_direct) {
    tally_.not_direct({"small_range", "Some ranges are too small to gain from DMA.", ""});
    return false;
  }
  if (is_cached && !sizing_.force_direct) {
    tally_.not_direct({"in_page_cache", "Some ranges are in the page cache, which is faster.", ""});
    return false;
  }
  if (state == Direct::untried) {
    const auto refusal = store.direct().prove(device_, terms_.direction, false);
    if (refusal) tally_.not_direct(*refusal);
    state = refusal ? Direct::refused : Direct::proven;
  }
  return state == Direct::proven;
}

Route Router::through_cache(const Store& store, Extent extent) const {
  // tmpfs has small pages, which pin no faster than they copy. A window has a fixed price, which
  // less than a slot does not earn back.
  const bool maps = sizing_.prefer_mapped && terms_.direction == Direction::read &&
                    !terms_.is_brief && extent.size == sizing_.slot_size &&
                    !device_.traits().id.is_host() && !store.traits().in_memory;
  return maps ? Route::mapped : Route::cached;
}

}  // namespace headrace
