#pragma once

#include <optional>

#include "device.hpp"
#include "sizing.hpp"
#include "store.hpp"
#include "tally.hpp"

namespace headrace {

/// Chooses the route of each range for one transfer, and records the reasons.
class Router {
 public:
  Router(const DeviceTraits& device, const Sizing& sizing, std::optional<Route> require,
         Tally& tally);

  /// Throws if the required route is known not to work for this store.
  void check_required(Store& store) const;
  Route choose(Store& store, Extent extent);

 private:
  Route through_cache(const Store& store) const;

  const DeviceTraits& device_;
  const Sizing& sizing_;
  const std::optional<Route> require_;
  Tally& tally_;
};

}  // namespace headrace
