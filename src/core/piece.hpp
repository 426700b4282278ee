// The unit of delivery: some elements of a file, and where they go. For a write, the target is
// where they come from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "extent.hpp"
#include "transform.hpp"

namespace headrace {

class BlockSums;

/// The elements [first, first + count) of a transform. It is never empty. One with no target is a
/// filler, whose bytes are read only to be summed.
struct Piece {
  std::uint64_t origin = 0;     ///< The file offset of element 0.
  std::byte* target = nullptr;  ///< The device address of element 0.
  Transform transform;
  std::uint64_t first = 0;
  std::uint64_t count = 0;
  std::size_t item = 0;       ///< Which of the transfer's items it helps to fill.
  BlockSums* sums = nullptr;  ///< Gets all the bytes from its begin to its end.

  std::uint64_t offset_of(std::uint64_t element) const {
    return origin + transform.locate(element).source;
  }
  std::uint64_t end_of(std::uint64_t element) const {
    return offset_of(element) + transform.source_width();
  }
  std::uint64_t begin() const { return offset_of(first); }
  std::uint64_t end() const { return end_of(first + count - 1); }
  std::byte* first_target() const { return target + transform.locate(first).target; }
  bool is_filler() const { return target == nullptr; }
  /// Whether its target holds the very bytes of its span.
  bool is_copy() const { return transform.is_plain() && !is_filler(); }
  /// The bytes that it delivers.
  std::uint64_t bytes() const { return is_filler() ? 0 : count * transform.target_width(); }
};

/// Whether elements on these axes lie end to end, in the file and in the target.
bool is_dense(std::span<const Axis> axes, const Transform& transform);

/// Appends the pieces for a whole box, in file order and in the simplest form that is equal to it.
/// `box` gives the origin, target, dtypes and item; `axes`, outermost first, may be of any rank.
void append_box(std::vector<Piece>& pieces, Piece box, const std::vector<Axis>& axes);

}  // namespace headrace
