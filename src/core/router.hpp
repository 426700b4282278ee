#pragma once

#include <map>
#include <optional>

#include "ledger.hpp"
#include "sizing.hpp"
#include "store.hpp"

namespace headrace {

/// Chooses the route of each range for one transfer, and records the reasons.
class Router {
 public:
  Router(Device& device, const Sizing& sizing, const Terms& terms, Tally& tally);

  /// Comes before a store's first `choose`. Throws if the required route does not work for it.
  void admit(Store& store);
  Route choose(Store& store, Extent extent);

 private:
  enum class Direct : std::uint8_t { refused, untried, proven };

  std::optional<Reason> direct_refusal(Store& store) const;
  bool goes_direct(Store& store, Extent extent, bool is_cached);
  Route through_cache(const Store& store, Extent extent) const;

  Device& device_;
  const Sizing& sizing_;
  const Terms& terms_;
  Tally& tally_;
  std::map<const Store*, Direct> direct_;
};

}  // namespace headrace
