#include "engine/piece_iterator.hpp"

#include <algorithm>

#include "device/block_sums.hpp"
#include "util/arithmetic.hpp"

namespace headrace::engine {

// The end of the run of close elements that starts at the piece's first.
std::uint64_t PieceIterator::end_of_run(const device::Piece& piece) const {
  const std::uint64_t end = piece.first + piece.count;
  const device::Layout* layout = piece.transform.layout.get();
  if (layout == nullptr) return end;
  std::uint64_t elements = 1;
  std::uint64_t span = piece.transform.source_width();
  for (int d = layout->rank - 1; d >= 0; --d) {
    const device::Axis& axis = layout->axes[d];
    if (axis.source_stride > span && axis.source_stride - span > gap_) break;
    elements *= axis.size;
    span += (axis.size - 1) * axis.source_stride;
  }
  return std::min(end, align_down(piece.first, elements) + elements);
}

// How many of the next elements are in one run and end by `limit`.
std::uint64_t PieceIterator::elements_before(std::uint64_t limit) const {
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

Extent PieceIterator::ahead() const {
  const std::uint64_t begin = rest_.begin();
  std::uint64_t end = rest_.end_of(end_of_run(rest_) - 1);
  for (const device::Piece& piece : pieces_.subspan(1)) {
    if (end - begin >= slot_size_ || piece.begin() - end > gap_) break;
    end = piece.end_of(end_of_run(piece) - 1);
  }
  return {begin, std::min(end - begin, slot_size_)};
}

std::uint64_t PieceIterator::take(std::vector<device::Piece>& out, std::uint64_t end,
                                  std::uint64_t limit) {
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

void PieceIterator::advance(const device::Piece& taken) {
  continues_copy_ = rest_.count > 0 && rest_.is_copy();
  if (rest_.count > 0) {
    if (rest_.sums == nullptr || !rest_.transform.layout) return;
    fill_gap_after(taken);
  }
  if (deferred_.empty()) {
    pieces_ = pieces_.subspan(1);
    if (!done()) rest_ = pieces_.front();
  } else {
    rest_ = std::move(deferred_.back());
    deferred_.pop_back();
  }
}

void PieceIterator::fill_gap_after(const device::Piece& taken) {
  const auto after = device::checksum_suffix(taken, rest_.begin());
  const auto before = device::checksum_prefix(rest_, after ? after->end() : taken.end());
  deferred_.push_back(rest_);
  if (before) deferred_.push_back(*before);
  if (after) deferred_.push_back(*after);
}

}  // namespace headrace::engine
