// Cutting pieces into chunks. No I/O happens here.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "arithmetic.hpp"
#include "chunk.hpp"
#include "direction.hpp"

namespace headrace {

using Plan = std::vector<Chunk>;

struct PlanLimits {
  std::uint64_t slot_size = 0;    ///< Bounds a chunk, and any piece that is not a copy.
  std::uint64_t window_size = 0;  ///< Bounds a mapped chunk instead.
  std::uint64_t alignment = 0;    ///< Of extents that pass the page cache. It divides both sizes.
  /// Bounds a cached chunk, so that several threads share a short transfer.
  std::uint64_t cached_size = slot_size;
  /// Unless 0, it also bounds a warm read that starts in a copy of at least that size.
  std::uint64_t part_size = 0;
  /// Direct reads stop here, before the file's last, partial block.
  std::uint64_t whole_blocks_end = std::numeric_limits<std::uint64_t>::max();
  /// Whether a store can use this memory itself on that route. Unset means never.
  std::function<bool(Route, std::span<const std::byte>)> is_reachable;
  /// Set for a packed file, whose pieces are then those of the original.
  const Frames* frames = nullptr;
};

/// Unwanted bytes are read to join two ranges only up to this gap.
inline constexpr std::uint64_t max_gap = 16 * KiB;

struct Choice {
  Choice(Route its_route, std::string_view why = {}) : route(its_route), not_direct(why) {}

  Route route;
  std::string_view not_direct;  ///< As in a Chunk.
  bool is_cold = false;         ///< It goes through the page cache, but is not there yet.
};

/// Gives the route for up to a slot of a file.
using ChooseRoute = std::function<Choice(Extent)>;

using TakePlan = std::function<void(Plan)>;

/// The reason of a part of a block that was to go by DMA.
inline constexpr std::string_view ragged_ends = "ragged_ends";

/// `pieces` are of one file, in file order, and do not overlap there. Every element of them is in
/// exactly one chunk of the result.
///
/// Pieces to write must be dense in the file, and aligned there to their elements. Their chunks
/// cover no other byte, so what is not a whole block goes by `cached`, where the kernel merges it
/// with its neighbours.
///
/// `take_early` gets the beginning of a long plan in growing stretches, so that those can start.
/// The result is then the rest, which is not empty.
Plan make_plan(Direction direction, std::span<const Piece> pieces, const PlanLimits& limits,
               const ChooseRoute& choose, const TakePlan& take_early = nullptr);

}  // namespace headrace
