#include "router.hpp"

#include <algorithm>

#include "fail.hpp"
#include "reasons.hpp"

namespace headrace {
namespace {

[[noreturn]] void refuse(const Store& store, Route route, const Reason& reason) {
  fail(ErrorKind::route, "{}: the required route '{}' is not available. {}", store.traits().name,
       to_string(route), Refusal(reason).what());
}

}  // namespace

Router::Router(Device& device, const Sizing& sizing, const Terms& terms, Tally& tally,
               std::pmr::memory_resource* memory)
    : device_(device), sizing_(sizing), terms_(terms), tally_(tally), prospects_(memory) {
  if (terms.require == Route::compat || terms.require == Route::unconfirmed) {
    fail(ErrorKind::argument, "the route '{}' is an outcome, and cannot be required",
         to_string(*terms.require));
  }
  tally_.used(device.traits().id, sizing.threads);
  for (const Reason& reason : sizing.fallbacks) tally_.fallback(reason);
}

SharedReason Router::direct_refusal(Store& store) const {
  if (!device_.traits().id.is_host() && frames_of(store) != nullptr) return share(packed_reason());
  if (!device_.traits().id.is_host()) return store.direct().known_refusal(terms_.direction);
  // Never destroyed, since a transfer may start while the process exits.
  static const SharedReason* const host_memory = new SharedReason(
      share({{"host_memory", "The bytes are in host memory, and DMA reaches only a GPU.", ""}}));
  return *host_memory;
}

void Router::admit(Store& store, const Frames* frames) {
  const auto require = terms_.require;
  Prospect& prospect = prospects_[&store];
  prospect.frames = frames;
  auto refusal = direct_refusal(store);
  if (require == Route::direct) {
    if (!refusal) refusal = share(store.direct().prove(device_, terms_.direction, true));
    if (refusal) refuse(store, Route::direct, *refusal);
    return;
  }
  if (refusal) {
    prospect.refusal = tally_.not_direct(std::move(refusal));
  } else if (require) {
    prospect.refusal =
        tally_.not_direct({"other_route_required", "Another route was required.", ""});
  }

  if (require == Route::remote && store.remote() == nullptr) {
    refuse(store, Route::remote, {"", "It serves only URLs.", ""});
  } else if (require == Route::mapped && store.remote() != nullptr) {
    refuse(store, Route::mapped, {"", "It serves only local files.", ""});
  } else if (require == Route::mapped && frames != nullptr) {
    refuse(store, Route::mapped, packed_reason());
  } else if (require == Route::staged) {
    if (const auto reason = store.uncached_refusal()) refuse(store, Route::staged, *reason);
  } else if (require == Route::mapped && terms_.direction == Direction::write) {
    refuse(store, Route::mapped, {"", "It serves only reads.", ""});
  }
}

Choice Router::choose(Store& store, Extent extent) {
  RemoteStore* const remote = store.remote();
  if (remote != nullptr && (terms_.require == Route::remote || !remote->is_local(extent))) {
    if (terms_.require.value_or(Route::remote) != Route::remote) {
      refuse(store, *terms_.require, {"", "The bytes are not in this node's cache.", ""});
    }
    return {Route::remote, prospects_[&store].refusal};
  }
  if (terms_.require) return {*terms_.require, prospects_[&store].refusal};
  // The page cache takes a small write far sooner than a drive does.
  const bool is_cached =
      (terms_.direction == Direction::write && extent.size < sizing_.least_large_range()) ||
      terms_.fills_cache || store.is_cached(extent);
  const std::string_view why = why_not_direct(store, extent, is_cached);
  if (why.empty()) return Route::direct;
  if (is_cached) return {through_cache(store, extent), why};
  const auto refusal = store.uncached_refusal();
  if (!refusal) return {Route::staged, why};
  tally_.fallback(*refusal);
  Choice cold{Route::cached, why};
  cold.is_cold = true;
  return cold;
}

std::string_view Router::why_not_direct(Store& store, Extent extent, bool is_cached) {
  Prospect& prospect = prospects_[&store];
  if (!prospect.refusal.empty()) return prospect.refusal;
  if (extent.size < sizing_.least_large_range() && !sizing_.force_direct) {
    return tally_.not_direct({"small_range", "Some ranges are too small to gain from DMA.", ""});
  }
  if (is_cached && !sizing_.force_direct) {
    return tally_.not_direct(
        {"in_page_cache", "Some ranges are in the page cache, which is faster.", ""});
  }
  if (!std::exchange(prospect.is_proven, true)) {
    const auto refusal = store.direct().prove(device_, terms_.direction, false);
    if (refusal) prospect.refusal = tally_.not_direct(*refusal);
  }
  return prospect.refusal;
}

Route Router::through_cache(Store& store, Extent extent) const {
  // tmpfs has small pages, which pin no faster than they copy. A window has a fixed price, which
  // less than a slot does not earn back.
  const bool maps = sizing_.prefer_mapped && terms_.direction == Direction::read &&
                    !terms_.is_brief && extent.size == sizing_.slot_size &&
                    !device_.traits().id.is_host() && !store.traits().in_memory &&
                    store.remote() == nullptr && frames_of(store) == nullptr;
  return maps ? Route::mapped : Route::cached;
}

}  // namespace headrace
