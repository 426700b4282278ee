// A *piece* is the unit of delivery: some elements of a file, and their *target* in a device's
// memory. For a write, the target is where the elements come from. A *box* is a strided,
// rectangular selection of a stored tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "device/transform.hpp"
#include "util/extent.hpp"

namespace headrace::device {

class BlockSums;

/// The elements [first, first + count) of a transform, of which there is at least one. A piece with
/// no target is *checksum-only*: its bytes are read just to complete a checksum block.
struct Piece {
  std::uint64_t origin = 0;     ///< The file offset of element 0.
  std::byte* target = nullptr;  ///< The device address of element 0.
  Transform transform;
  std::uint64_t first = 0;
  std::uint64_t count = 0;
  std::size_t item = 0;       ///< What a caller can wait for, such as a tensor's number.
  BlockSums* sums = nullptr;  ///< If set, checksums every byte from begin() to end().

  std::uint64_t offset_of(std::uint64_t element) const {
    return origin + transform.locate(element).source;
  }
  std::uint64_t end_of(std::uint64_t element) const {
    return offset_of(element) + transform.source_width();
  }
  std::uint64_t begin() const { return offset_of(first); }
  std::uint64_t end() const { return end_of(first + count - 1); }
  std::byte* first_target() const { return target + transform.locate(first).target; }
  bool is_checksum_only() const { return target == nullptr; }
  /// Whether the piece is a *plain copy*: the target gets exactly the bytes from begin() to end().
  bool is_copy() const { return transform.is_plain() && !is_checksum_only(); }
  /// The bytes that the piece delivers to its target.
  std::uint64_t bytes() const { return is_checksum_only() ? 0 : count * transform.target_width(); }
};

/// Whether elements on these axes lie end to end, in the file and in the target.
bool is_dense(std::span<const Axis> axes, const Transform& transform);

/// Appends the pieces for a whole box, in file order and with as few axes as possible. `box` gives
/// the origin, target, dtypes and item. `axes` are outermost first, and may be of any rank.
void append_box(std::vector<Piece>& pieces, Piece box, const std::vector<Axis>& axes);

}  // namespace headrace::device
