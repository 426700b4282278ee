#include "cutter.hpp"

#include <algorithm>

#include "arithmetic.hpp"

namespace headrace {

// The end of the run of close elements that starts at the piece's first.
std::uint64_t Cutter::end_of_run(const Piece& piece) const {
  const std::uint64_t end = piece.first + piece.count;
  const Layout* layout = piece.transform.layout.get();
  if (layout == nullptr) return end;
  std::uint64_t elements = 1;
  std::uint64_t span = piece.transform.source_width();
  for (int d = layout->rank - 1; d >= 0; --d) {
    const Axis& axis = layout->axes[d];
    if (axis.source_stride - span > gap_) break;
    elements *= axis.size;
    span += (axis.size - 1) * axis.source_stride;
  }
  return std::min(end, align_down(piece.first, elements) + elements);
}

// How many of the next elements are in one run and end by `limit`.
std::uint64_t Cutter::elements_before(std::uint64_t limit) const {
  std::uint64_t low = rest_.first;
  std::uint64_t high = end_of_run(rest_);
  if (rest_.end_of(high - 1) <= limit) return high - low;
  while (low < high) {
    const std::uint64_t middle = low + (high - low) / 2;
    if (rest_.end_of(middle) <= limit) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low - rest_.first;
}

Extent Cutter::ahead() const {
  const std::uint64_t begin = rest_.begin();
  std::uint64_t end = rest_.end_of(end_of_run(rest_) - 1);
  for (const Piece& piece : pieces_.subspan(1)) {
    if (end - begin >= slot_size_ || piece.begin() - end > gap_) break;
    end = piece.end_of(end_of_run(piece) - 1);
  }
  return {begin, std::min(end - begin, slot_size_)};
}

std::uint64_t Cutter::take(std::vector<Piece>& out, std::uint64_t end, std::uint64_t limit) {
  while (follows_closely(end)) {
    const bool plain = rest_.transform.is_plain();
    const std::uint64_t count =
        elements_before(plain ? limit : std::min(limit, rest_.begin() + slot_size_));
    if (count == 0) break;
    // One long copy is faster than several short ones.
    if (plain && !out.empty() && rest_.first > pieces_.front().first) {
      out.back().count += count;
    } else {
      out.emplace_back(rest_).count = count;
    }
    end = out.back().end();
    advance(count);
  }
  return end;
}

void Cutter::advance(std::uint64_t count) {
  rest_.first += count;
  rest_.count -= count;
  if (rest_.count > 0) return;
  pieces_ = pieces_.subspan(1);
  if (!done()) rest_ = pieces_.front();
}

}  // namespace headrace
