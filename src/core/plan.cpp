#include "plan.hpp"

#include <algorithm>

#include "handles.hpp"

namespace headrace {
namespace {

// The end of the run of elements, from the piece's first, that has no wide gap in it.
std::uint64_t end_of_run(const Piece& piece) {
  const std::uint64_t end = piece.first + piece.count;
  const Layout* layout = piece.transform.layout.get();
  if (layout == nullptr) return end;
  std::uint64_t elements = 1;
  std::uint64_t span = piece.transform.source_width();
  for (int d = layout->rank - 1; d >= 0; --d) {
    const Axis& axis = layout->axes[d];
    if (axis.source_stride - span > max_gap_within_tensor) break;
    elements *= axis.size;
    span += (axis.size - 1) * axis.source_stride;
  }
  return std::min(end, align_down(piece.first, elements) + elements);
}

// How many elements, from the piece's first, are in one run and end by `limit`.
std::uint64_t elements_before(const Piece& piece, std::uint64_t limit) {
  std::uint64_t low = piece.first;
  std::uint64_t high = end_of_run(piece);
  if (piece.end_of(high - 1) <= limit) return high - low;
  while (low < high) {
    const std::uint64_t middle = low + (high - low) / 2;
    if (piece.end_of(middle) <= limit) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low - piece.first;
}

// Walks through the pieces, and hands out what is left of them bit by bit.
class Cutter {
 public:
  Cutter(std::span<const Piece> pieces, std::uint64_t slot_size)
      : pieces_(pieces), slot_size_(slot_size), rest_(pieces.front()) {}

  bool done() const { return pieces_.empty(); }
  std::uint64_t position() const { return rest_.begin(); }

  /// Takes all that follows closely on `end` and ends by `limit`. Gives the new end.
  std::uint64_t take(std::vector<Piece>& out, std::uint64_t end, std::uint64_t limit) {
    while (!done() && position() - end <= max_gap_between_tensors) {
      const bool plain = rest_.transform.is_plain();
      const std::uint64_t count =
          elements_before(rest_, plain ? limit : std::min(limit, position() + slot_size_));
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

 private:
  void advance(std::uint64_t count) {
    rest_.first += count;
    rest_.count -= count;
    if (rest_.count > 0) return;
    pieces_ = pieces_.subspan(1);
    if (!done()) rest_ = pieces_.front();
  }

  std::span<const Piece> pieces_;
  std::uint64_t slot_size_;
  Piece rest_;  // of pieces_.front()
};

bool can_read_in_place(const Chunk& chunk, const PlanLimits& limits) {
  const auto plain = [](const Piece& piece) { return piece.transform.is_plain(); };
  if (!limits.host_targets || !std::ranges::all_of(chunk.pieces, plain)) return false;
  if (chunk.route != Route::staged) return chunk.route == Route::cached;
  const Piece& piece = chunk.pieces.front();
  return piece.bytes() == chunk.extent.size &&
         reinterpret_cast<std::uintptr_t>(piece.first_target()) % limits.alignment == 0;
}

}  // namespace

std::uint64_t Chunk::bytes() const {
  std::uint64_t total = 0;
  for (const Piece& piece : pieces) total += piece.bytes();
  return total;
}

Plan make_plan(std::span<const Piece> pieces, const PlanLimits& limits, const ChooseRoute& choose) {
  Plan plan;
  if (pieces.empty()) return plan;
  const std::uint64_t last = pieces.back().end();
  for (Cutter cutter(pieces, limits.slot_size); !cutter.done();) {
    const auto route_ahead = [&] {
      return choose({cutter.position(), std::min(limits.slot_size, last - cutter.position())});
    };
    Chunk& chunk = plan.emplace_back();
    chunk.route = route_ahead();
    std::uint64_t unit = chunk.route == Route::staged ? limits.alignment : 1;
    if (chunk.route == Route::mapped) unit = page_size();
    const std::uint64_t begin = align_down(cutter.position(), unit);
    std::uint64_t limit = begin + limits.slot_size;
    std::uint64_t end = cutter.take(chunk.pieces, cutter.position(), limit);
    // A mapped chunk grows a slot at a time, for as long as the route holds.
    while (chunk.route == Route::mapped && !cutter.done() &&
           cutter.position() - end <= max_gap_between_tensors &&
           (limit += limits.slot_size) <= begin + limits.window_size &&
           route_ahead() == Route::mapped) {
      end = cutter.take(chunk.pieces, end, limit);
    }
    chunk.extent = {begin, align_up(end, unit) - begin};
    chunk.in_place = can_read_in_place(chunk, limits);
  }
  return plan;
}

}  // namespace headrace
