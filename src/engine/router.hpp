#pragma once

#include <map>

#include "engine/cache_policy.hpp"
#include "engine/codec_scratch.hpp"
#include "engine/sizing.hpp"
#include "engine/transfer_state.hpp"
#include "storage/store.hpp"

namespace headrace::engine {

/// Chooses the route of each range for one transfer, and adds the reasons to the report.
class Router {
 public:
  Router(device::Device& device, CodecScratch& codec_scratch, const Sizing& sizing,
         const TransferConfig& config, ReportBuilder& report_builder);

  /// Must precede the store's first `choose`. Throws RequiredRouteError if the store cannot serve
  /// the required route.
  void admit(storage::Store& store, const codec::Frames* frames);
  /// Names the pieces of one store whose ranges the next calls of `choose` are about.
  void begin(std::span<const device::Piece> pieces) { cache_policy_.begin(pieces); }
  /// Returns the required route, if there is one. Otherwise bytes that only a server has go by
  /// `remote`. Bytes in the page cache, and small writes, go by `cached`, or by `mapped` for long
  /// reads with Sizing::prefer_mapped. Other bytes go by `cached` if CachePolicy wants them
  /// cached, else by `direct` if the range is large and DMA works, else by `staged` if O_DIRECT
  /// works, else by `cached`.
  RouteChoice choose(storage::Store& store, Extent extent);
  const codec::Frames* frames_of(const storage::Store& store) const {
    return stores_.at(&store).frames;
  }
  /// Readies the GPU to decode the store's frames, and returns PlanLimits::gpu_decoded_size. If the
  /// CPU must decode them, returns 0, or throws if that rules out the required route.
  std::uint64_t open_decoder(storage::Store& store);

 private:
  // What the router knows of one admitted store.
  struct StoreState {
    std::string_view refusal;  // the code of the reason why DMA is ruled out, if it is
    bool is_proven = false;
    const codec::Frames* frames = nullptr;
    bool gpu_decodes = false;
  };

  SharedReason direct_refusal(storage::Store& store) const;
  std::string_view why_not_direct(storage::Store& store, Extent extent, bool is_cached);
  Route through_cache(storage::Store& store, Extent extent) const;

  device::Device& device_;
  CodecScratch& codec_scratch_;
  const Sizing& sizing_;
  const TransferConfig& config_;
  ReportBuilder& report_builder_;
  CachePolicy cache_policy_;
  std::map<const storage::Store*, StoreState> stores_;
};

}  // namespace headrace::engine
