#include "device/piece.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace headrace::device {
namespace {

// Drops axes of size 1, and joins neighbouring axes that are contiguous in both the file and the
// target.
std::vector<Axis> simplify(const std::vector<Axis>& axes) {
  std::vector<Axis> simple;
  for (Axis axis : axes) {
    if (axis.size == 1) continue;
    if (!simple.empty() && simple.back().source_stride == axis.size * axis.source_stride &&
        simple.back().target_stride == static_cast<std::int64_t>(axis.size) * axis.target_stride) {
      axis.size *= simple.back().size;
      simple.pop_back();
    }
    simple.push_back(axis);
  }
  return simple;
}

void append_simple(std::vector<Piece>& pieces, Piece box, std::span<const Axis> axes) {
  if (axes.size() > Layout::max_rank) {
    for (std::uint64_t i = 0; i < axes[0].size; ++i) {
      Piece slice = box;
      slice.origin += i * axes[0].source_stride;
      slice.target += static_cast<std::int64_t>(i) * axes[0].target_stride;
      append_simple(pieces, slice, axes.subspan(1));
    }
    return;
  }
  box.count = 1;
  for (const Axis& axis : axes) box.count *= axis.size;
  if (!is_dense(axes, box.transform)) {
    auto layout = std::make_shared<Layout>();
    layout->rank = static_cast<int>(axes.size());
    std::ranges::copy(axes, std::begin(layout->axes));
    box.transform.layout = std::move(layout);
  } else if (box.transform.is_plain()) {
    box.count *= box.transform.target_width();  // as bytes, it can be cut anywhere
    box.transform = {};
  }
  pieces.push_back(std::move(box));
}

}  // namespace

bool is_dense(std::span<const Axis> axes, const Transform& transform) {
  if (axes.empty()) return true;
  return axes.size() == 1 && axes[0].source_stride == transform.source_width() &&
         std::cmp_equal(axes[0].target_stride, transform.target_width());
}

void append_box(std::vector<Piece>& pieces, Piece box, const std::vector<Axis>& axes) {
  if (std::ranges::find(axes, 0U, &Axis::size) != axes.end()) return;
  append_simple(pieces, std::move(box), simplify(axes));
}

}  // namespace headrace::device
