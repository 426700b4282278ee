#pragma once

#include <map>
#include <memory_resource>

#include "ledger.hpp"
#include "sizing.hpp"
#include "store.hpp"

namespace headrace {

/// Chooses the route of each range for one transfer, and records the reasons.
class Router {
 public:
  Router(Device& device, const Sizing& sizing, const Terms& terms, Tally& tally,
         std::pmr::memory_resource* memory);

  /// Comes before a store's first `choose`. Throws if the required route does not work for it.
  void admit(Store& store, const Frames* frames);
  Choice choose(Store& store, Extent extent);
  const Frames* frames_of(const Store& store) const { return prospects_.at(&store).frames; }

 private:
  // A store's chance of DMA.
  struct Prospect {
    std::string_view refusal;  // the code of the reason, where it has none
    bool is_proven = false;
    const Frames* frames = nullptr;
  };

  SharedReason direct_refusal(Store& store) const;
  std::string_view why_not_direct(Store& store, Extent extent, bool is_cached);
  Route through_cache(Store& store, Extent extent) const;

  Device& device_;
  const Sizing& sizing_;
  const Terms& terms_;
  Tally& tally_;
  std::pmr::map<const Store*, Prospect> prospects_;
};

}  // namespace headrace
