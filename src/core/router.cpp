#include "router.hpp"

#include "fail.hpp"

namespace headrace {
namespace {

[[noreturn]] void refuse(const Store& store, Route route, const std::vector<Reason>& reasons) {
  std::string why;
  for (const Reason& reason : reasons) {
    why += " " + reason.message + (reason.fix.empty() ? "" : " " + reason.fix);
  }
  fail(ErrorKind::route, "{}: the required route '{}' is not available.{}", store.traits().name,
       to_string(route), why);
}

}  // namespace

Router::Router(const DeviceTraits& device, const Sizing& sizing, std::optional<Route> require,
               Tally& tally)
    : device_(device), sizing_(sizing), require_(require), tally_(tally) {
  tally_.used(to_string(device.id), sizing.threads);
  for (const Reason& reason : device.not_direct) tally_.not_direct(reason);
  for (const Reason& reason : sizing.fallbacks) tally_.fallback(reason);
}

void Router::check_required(Store& store) const {
  if (require_ == Route::direct) refuse(store, Route::direct, device_.not_direct);
  if (require_ != Route::staged) return;
  if (const auto refusal = store.uncached_refusal()) refuse(store, Route::staged, {*refusal});
}

Route Router::choose(Store& store, Extent extent) {
  if (require_) return *require_;
  if (store.is_cached(extent)) return through_cache(store);
  const auto refusal = store.uncached_refusal();
  if (!refusal) return Route::staged;
  tally_.fallback(*refusal);
  return Route::cached;
}

Route Router::through_cache(const Store& store) const {
  // tmpfs has small pages, which pin no faster than they copy.
  const bool maps = sizing_.prefer_mapped && !device_.id.is_host() && !store.traits().in_memory;
  return maps ? Route::mapped : Route::cached;
}

}  // namespace headrace
