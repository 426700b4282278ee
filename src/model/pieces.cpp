#include "model/pieces.hpp"

#include <algorithm>
#include <queue>

#include "engine/strides.hpp"

namespace headrace::model {
namespace {

// The positions [first, end) in an IndexRange.
struct RangePositions {
  std::uint64_t first;
  std::uint64_t end;
};

// The positions in the range whose indices lie in [corner, corner + size).
RangePositions positions_within(const IndexRange& range, std::uint64_t corner, std::uint64_t size) {
  const auto before = [&](std::uint64_t bound) {
    if (bound <= range.start) return std::uint64_t{0};
    return std::min(range.count, (bound - range.start - 1) / range.step + 1);
  };
  return {before(corner), before(corner + size)};
}

// Appends the box on the `inner` axes once for each index of the `outer` ones.
void append_repeated(std::vector<device::Piece>& pieces, device::Piece box,
                     std::span<const device::Axis> outer, const std::vector<device::Axis>& inner) {
  if (outer.empty()) return device::append_box(pieces, std::move(box), inner);
  for (std::uint64_t i = 0; i < outer[0].size; ++i) {
    check_cancelled_sometimes(pieces.size());
    device::Piece next = box;
    next.origin += i * outer[0].source_stride;
    next.target += static_cast<std::int64_t>(i) * outer[0].target_stride;
    append_repeated(pieces, std::move(next), outer.subspan(1), inner);
  }
}

// The elements of a Piece must advance through the file. Sorting the axes by their stored strides
// achieves that for a transposed or sliced tensor. An axis that comes back to bytes which the finer
// ones span, as in sliding windows, gets a piece for each of its indices. So does an axis of stride
// 0 that repeats many bytes. One that repeats few becomes an innermost axis, so they are read once.
void append_strided_box(std::vector<device::Piece>& pieces, device::Piece box,
                        std::vector<device::Axis> axes) {
  std::ranges::sort(axes, [](const device::Axis& a, const device::Axis& b) {
    return a.source_stride != b.source_stride ? a.source_stride < b.source_stride : a.size > b.size;
  });
  constexpr std::uint64_t min_bytes_to_read_again = 256 * KiB;
  std::uint64_t distinct_bytes = box.transform.source_width();
  for (const device::Axis& axis : axes) distinct_bytes *= axis.source_stride > 0 ? axis.size : 1;
  std::vector<device::Axis> advancing;
  std::vector<device::Axis> repeating;
  std::uint64_t span = box.transform.source_width();
  for (const device::Axis& axis : axes) {
    if (axis.size == 1) continue;
    const bool stays = axis.source_stride == 0 && distinct_bytes < min_bytes_to_read_again;
    if (axis.source_stride < span && !stays) {
      repeating.push_back(axis);
      continue;
    }
    advancing.push_back(axis);
    span += (axis.size - 1) * axis.source_stride;
  }
  std::ranges::reverse(advancing);
  append_repeated(pieces, std::move(box), repeating, advancing);
}

bool is_in_file_order(std::span<const device::Piece> pieces) {
  return std::ranges::adjacent_find(pieces,
                                    [](const device::Piece& piece, const device::Piece& next) {
                                      return next.begin() < piece.end();
                                    }) == pieces.end();
}

}  // namespace

std::vector<std::vector<device::Piece>> split_overlapping(std::vector<device::Piece> pieces) {
  using ListEnd = std::pair<std::uint64_t, std::size_t>;  // where a list ends, and its number
  std::priority_queue<ListEnd, std::vector<ListEnd>, std::greater<>> ends;
  std::vector<std::vector<device::Piece>> lists;
  for (device::Piece& piece : pieces) {
    std::size_t list = lists.size();
    if (!ends.empty() && ends.top().first <= piece.begin()) {
      list = ends.top().second;
      ends.pop();
    } else {
      lists.emplace_back();
    }
    ends.emplace(piece.end(), list);
    lists[list].push_back(std::move(piece));
  }
  return lists;
}

bool overlaps(const Subtensor& subtensor, const ModelReader::Place& place) {
  if (place.box == nullptr) return true;
  for (std::size_t d = 0; d < subtensor.ranges.size(); ++d) {
    const auto [first, end] =
        positions_within(subtensor.ranges[d], place.box->corner[d], place.box->shape[d]);
    if (first == end) return false;
  }
  return true;
}

void append_pieces(std::vector<device::Piece>& pieces, const TensorInfo& stored,
                   const Subtensor& subtensor, const ModelReader::Place& place,
                   const Tensor& target) {
  const Shard::Entry& entry = place.shard().entries[place.entry];
  device::Piece box{.origin = entry.extent.offset,
                    .target = target.memory.data + target.offset,
                    .transform = {engine::addressable_dtype(stored.dtype),
                                  engine::addressable_dtype(target.dtype), nullptr}};
  const Shape wanted = engine::addressable_shape(target.shape, target.dtype);
  const Shape held = engine::addressable_shape(entry.info.shape, stored.dtype);
  const auto dense_source = engine::dense_strides(held, box.transform.source_width());
  const auto target_strides = target.strides.empty()
                                  ? engine::dense_strides(wanted, box.transform.target_width())
                                  : target.strides;
  std::vector<device::Axis> axes(wanted.size());
  for (std::size_t d = 0; d < axes.size(); ++d) {
    // The last dimension of a sub-byte dtype counts bytes here.
    const unsigned bits = d + 1 < axes.size() ? 8 : std::min(8U, bit_width(stored.dtype));
    const IndexRange asked = subtensor.ranges.empty() ? IndexRange{} : subtensor.ranges[d];
    const IndexRange range{asked.start * bits / 8, wanted[d], asked.step};
    const std::uint64_t corner = place.box == nullptr ? 0 : place.box->corner[d] * bits / 8;
    const auto [first, end] = positions_within(range, corner, held[d]);
    if (first == end) return;
    const std::uint64_t stride =
        entry.strides.empty() ? static_cast<std::uint64_t>(dense_source[d]) : entry.strides[d];
    box.origin += (range.start + first * range.step - corner) * stride;
    box.target += static_cast<std::int64_t>(first) * target_strides[d];
    axes[d] = {end - first, stride * range.step, target_strides[d]};
  }
  if (entry.strides.empty()) return device::append_box(pieces, std::move(box), axes);
  append_strided_box(pieces, std::move(box), std::move(axes));
}

std::vector<device::Piece>& PiecesByShard::of(const Shard& shard) {
  const auto [found, is_new] = pieces_.try_emplace(&shard);
  if (is_new) shards_.push_back(&shard);
  return found->second;
}

void PiecesByShard::start(engine::Transfer& transfer) {
  for (const Shard* shard : shards_) {
    std::vector<device::Piece>& pieces = pieces_[shard];
    if (is_in_file_order(pieces)) {
      transfer.add(*shard->store, pieces);
      continue;
    }
    // Ranks need not have stored their tensors in one order, and tensors may share their bytes.
    // Each call of `add` needs pieces that are in file order and do not overlap.
    std::ranges::sort(pieces, {}, &device::Piece::begin);
    for (const std::vector<device::Piece>& list : split_overlapping(std::move(pieces))) {
      transfer.add(*shard->store, list);
    }
  }
}

}  // namespace headrace::model
