#include "cutter.hpp"

#include <algorithm>

#include "arithmetic.hpp"
#include "block_sums.hpp"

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
    const std::uint64_t count =
        elements_before(rest_.is_copy() ? limit : std::min(limit, rest_.begin() + slot_size_));
    if (count == 0) break;
    // One long copy is faster than several short ones.
    if (continues_copy_ && !out.empty()) {
      out.back().count += count;
    } else {
      out.emplace_back(rest_).count = count;
    }
    end = out.back().end();
    rest_.first += count;
    rest_.count -= count;
    advance(out.back());
  }
  return end;
}

void Cutter::advance(const Piece& taken) {
  continues_copy_ = rest_.count > 0 && rest_.is_copy();
  if (rest_.count > 0) {
    if (rest_.sums == nullptr || !rest_.transform.layout) return;
    fill_gap_after(taken);
  }
  if (put_off_.empty()) {
    pieces_ = pieces_.subspan(1);
    if (!done()) rest_ = pieces_.front();
  } else {
    rest_ = std::move(put_off_.back());
    put_off_.pop_back();
  }
}

void Cutter::fill_gap_after(const Piece& taken) {
  const auto after = filler_after(taken, rest_.begin());
  const auto before = filler_before(rest_, after ? after->end() : taken.end());
  put_off_.push_back(rest_);
  if (before) put_off_.push_back(*before);
  if (after) put_off_.push_back(*after);
}

}  // namespace headrace
