// Cutting pieces into chunks, each of which is one read. No I/O happens here.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "arithmetic.hpp"
#include "headrace/report.hpp"
#include "piece.hpp"

namespace headrace {

struct Chunk {
  Route route = Route::cached;
  Extent extent;  ///< Covers the pieces. Aligned, unless the route is `cached`.
  std::vector<Piece> pieces;
  bool in_place = false;  ///< The store reads straight into the targets, with no slot.

  /// The bytes that it delivers.
  std::uint64_t bytes() const;
};

using Plan = std::vector<Chunk>;

struct PlanLimits {
  std::uint64_t slot_size = 0;    ///< Bounds a chunk, and any piece that is not plain.
  std::uint64_t window_size = 0;  ///< Bounds a mapped chunk instead.
  std::uint64_t alignment = 0;    ///< Of staged reads. It divides both sizes, as a page does.
  bool host_targets = false;      ///< Whether a store can write to the targets.
};

/// Unwanted bytes are read to join two tensors only up to this gap.
inline constexpr std::uint64_t max_gap_between_tensors = 16 * KiB;
/// Within a strided tensor the gaps are many, and a chunk costs as much as about this many bytes.
inline constexpr std::uint64_t max_gap_within_tensor = 256 * KiB;

/// Gives the route for up to a slot of a file.
using ChooseRoute = std::function<Route(Extent)>;

/// `pieces` are of one file, in file order, and do not overlap there. Every element of them is in
/// exactly one chunk of the result.
Plan make_plan(std::span<const Piece> pieces, const PlanLimits& limits, const ChooseRoute& choose);

}  // namespace headrace
