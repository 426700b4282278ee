#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "device/piece.hpp"

namespace headrace::engine {

/// Walks through pieces in file order, and splits them for the planner as it fills each chunk.
class PieceIterator {
 public:
  /// `pieces` must not be empty. Two elements are *close* if at most `gap` bytes lie between them.
  /// Only a plain copy is handed out with a span over `slot_size`. If a split leaves bytes of a
  /// checksum block outside every piece, a checksum-only piece is inserted for them.
  PieceIterator(std::span<const device::Piece> pieces, std::uint64_t gap, std::uint64_t slot_size)
      : pieces_(pieces), gap_(gap), slot_size_(slot_size), rest_(pieces.front()) {}

  bool done() const { return pieces_.empty(); }
  /// Where the next element lies in the file.
  Extent next() const { return {rest_.begin(), rest_.transform.source_width()}; }
  /// Whether the next element belongs to a plain copy whose whole size is at least `size`.
  bool is_in_copy_of(std::uint64_t size) const {
    return pieces_.front().is_copy() && pieces_.front().bytes() >= size;
  }
  bool follows_closely(std::uint64_t end) const { return !done() && rest_.begin() - end <= gap_; }
  /// The range from the next element to the first gap wider than `gap`, but at most one slot.
  Extent ahead() const;

  /// Appends to `out` the elements that follow closely on `end` and end by `limit`. Returns the
  /// offset at which the last one ends.
  std::uint64_t take(std::vector<device::Piece>& out, std::uint64_t end, std::uint64_t limit);

 private:
  std::uint64_t end_of_run(const device::Piece& piece) const;
  std::uint64_t elements_before(std::uint64_t limit) const;
  void advance(const device::Piece& taken);
  void fill_gap_after(const device::Piece& taken);

  std::span<const device::Piece> pieces_;
  std::uint64_t gap_;
  std::uint64_t slot_size_;
  device::Piece rest_;  // what is left of pieces_.front(), or a checksum-only piece
  std::vector<device::Piece> deferred_;  // what follows that checksum-only piece, last first
  bool continues_copy_ = false;
};

}  // namespace headrace::engine
