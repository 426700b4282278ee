#include "overlap.hpp"

#include <algorithm>

#include "strides.hpp"

namespace headrace {
namespace {

// The indices [first, end) of a range whose elements lie in [corner, corner + size).
struct Indices {
  std::uint64_t first;
  std::uint64_t end;
};

Indices within(const Range& range, std::uint64_t corner, std::uint64_t size) {
  const auto before = [&](std::uint64_t bound) {
    if (bound <= range.start) return std::uint64_t{0};
    return std::min(range.count, (bound - range.start - 1) / range.step + 1);
  };
  return {before(corner), before(corner + size)};
}

}  // namespace

bool needs(const Part& part, const Model::Place& place) {
  if (place.box == nullptr) return true;
  for (std::size_t d = 0; d < part.ranges.size(); ++d) {
    const auto [first, end] = within(part.ranges[d], place.box->corner[d], place.box->shape[d]);
    if (first == end) return false;
  }
  return true;
}

void append_overlap(std::vector<Piece>& pieces, const TensorInfo& stored, const Part& part,
                    const Model::Place& place, const Tensor& target) {
  Piece box{
      .origin = place.shard().entries[place.entry].extent.offset,
      .target = target.memory.data + target.offset,
      .transform = {addressable_dtype(stored.dtype), addressable_dtype(target.dtype), nullptr}};
  const Shape wanted = addressable_shape(target.shape, target.dtype);
  const Shape held =
      addressable_shape(place.box == nullptr ? stored.shape : place.box->shape, stored.dtype);
  const auto source_strides = dense_strides(held, box.transform.source_width());
  const auto target_strides =
      target.strides.empty() ? dense_strides(wanted, box.transform.target_width()) : target.strides;
  std::vector<Axis> axes(wanted.size());
  for (std::size_t d = 0; d < axes.size(); ++d) {
    // The last dimension of a packed dtype counts bytes here.
    const unsigned bits = d + 1 < axes.size() ? 8 : std::min(8U, bit_width(stored.dtype));
    const Range asked = part.ranges.empty() ? Range{} : part.ranges[d];
    const Range range{asked.start * bits / 8, wanted[d], asked.step};
    const std::uint64_t corner = place.box == nullptr ? 0 : place.box->corner[d] * bits / 8;
    const auto [first, end] = within(range, corner, held[d]);
    if (first == end) return;
    const auto stride = static_cast<std::uint64_t>(source_strides[d]);
    box.origin += (range.start + first * range.step - corner) * stride;
    box.target += static_cast<std::int64_t>(first) * target_strides[d];
    axes[d] = {end - first, stride * range.step, target_strides[d]};
  }
  append_box(pieces, std::move(box), axes);
}

}  // namespace headrace
