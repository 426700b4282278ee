// The planner, which cuts a transfer's pieces into chunks and gives each a route. It does no I/O.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "engine/chunk.hpp"
#include "util/arithmetic.hpp"
#include "util/extent.hpp"

namespace headrace::engine {

using Plan = std::vector<Chunk>;

struct PlanLimits {
  std::uint64_t slot_size = 0;    ///< Bounds a chunk, and any piece that is not a plain copy.
  std::uint64_t window_size = 0;  ///< Bounds a mapped chunk instead.
  std::uint64_t alignment = 0;    ///< Of extents that bypass the page cache. Divides both sizes.
  /// Bounds a cached chunk, so that several threads share a short transfer.
  std::uint64_t cached_size = slot_size;
  /// Unless 0, this bounds a read from the page cache that starts in a plain copy of at least this
  /// size.
  std::uint64_t subslot_size = 0;
  /// Direct reads stop here, before the file's last, partial block.
  std::uint64_t whole_blocks_end = std::numeric_limits<std::uint64_t>::max();
  /// Whether the store can use this target memory directly on that route, with no slot. Empty means
  /// never.
  std::function<bool(Route, std::span<const std::byte>)> is_reachable;
  /// Set for a packed file. The pieces then refer to offsets in the unpacked file.
  const codec::Frames* frames = nullptr;
  /// Unless 0, the GPU decodes the frames, and this bounds the plain bytes of a chunk.
  std::uint64_t gpu_decoded_size = 0;
};

/// One read covers two ranges only if at most this many unwanted bytes lie between them.
inline constexpr std::uint64_t max_gap = 16 * KiB;

struct RouteChoice {
  RouteChoice(Route chosen, std::string_view why = {}) : route(chosen), not_direct(why) {}

  Route route;
  std::string_view not_direct;    ///< See Chunk::not_direct.
  bool wants_huge_pages = false;  ///< See Chunk::wants_huge_pages.
  bool is_cold = false;           ///< See Chunk::is_cold.
};

/// Chooses the route for a range of the file that is at most one slot long.
using ChooseRoute = std::function<RouteChoice(Extent)>;

using TakePlan = std::function<void(Plan)>;

/// The code of the reason why a partial block at the end of a range did not go by DMA.
inline constexpr std::string_view ragged_ends_code = "ragged_ends";

/// `pieces` are of one file, in file order, and do not overlap there. Every element of them is in
/// exactly one chunk of the result.
///
/// Pieces to write must be dense in the file, and aligned there to their elements. Their chunks
/// cover no other byte, so a partial block goes by the route `cached`, where the kernel merges it
/// with its neighbours.
///
/// If `take_early` is set, it receives the first chunks of a long plan in groups of growing size,
/// so that they can start at once. The result is then the rest, which is not empty.
Plan make_plan(Direction direction, std::span<const device::Piece> pieces, const PlanLimits& limits,
               const ChooseRoute& choose, const TakePlan& take_early = nullptr);

}  // namespace headrace::engine
