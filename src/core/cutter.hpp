#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "piece.hpp"

namespace headrace {

/// Walks through pieces in file order, and hands out what is left of them bit by bit.
class Cutter {
 public:
  /// Elements are close if at most `gap` bytes lie between them. No piece that is handed out spans
  /// more than `slot_size`, unless it is a copy. Where a cut leaves part of a block out of every
  /// piece that has sums, a filler takes it.
  Cutter(std::span<const Piece> pieces, std::uint64_t gap, std::uint64_t slot_size)
      : pieces_(pieces), gap_(gap), slot_size_(slot_size), rest_(pieces.front()) {}

  bool done() const { return pieces_.empty(); }
  /// The next element.
  Extent next() const { return {rest_.begin(), rest_.transform.source_width()}; }
  /// Whether that is of a copy of at least this size, however much of it is left.
  bool is_in_copy_of(std::uint64_t size) const {
    return pieces_.front().is_copy() && pieces_.front().bytes() >= size;
  }
  bool follows_closely(std::uint64_t end) const { return !done() && rest_.begin() - end <= gap_; }
  /// From the next element to the first wide gap, but at most a slot.
  Extent ahead() const;

  /// Takes all that follows closely on `end` and ends by `limit`. Gives the new end.
  std::uint64_t take(std::vector<Piece>& out, std::uint64_t end, std::uint64_t limit);

 private:
  std::uint64_t end_of_run(const Piece& piece) const;
  std::uint64_t elements_before(std::uint64_t limit) const;
  void advance(const Piece& taken);
  void fill_gap_after(const Piece& taken);

  std::span<const Piece> pieces_;
  std::uint64_t gap_;
  std::uint64_t slot_size_;
  Piece rest_;                  // of pieces_.front(), or a filler within it
  std::vector<Piece> put_off_;  // what follows such a filler, last first
  bool continues_copy_ = false;
};

}  // namespace headrace
