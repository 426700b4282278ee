#include "box.hpp"

#include <algorithm>

#include "arithmetic.hpp"

namespace headrace {
namespace {

bool lies_within(const Box& box, const Shape& shape) {
  if (box.corner.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (box.corner[d] > shape[d] || box.shape[d] > shape[d] - box.corner[d]) return false;
  }
  return true;
}

bool splits_bytes(const Box& box, const TensorInfo& tensor) {
  const unsigned bits = bit_width(tensor.dtype);
  if (box.shape == tensor.shape) return false;
  return std::ranges::any_of(
      std::initializer_list{box.corner.back(), box.shape.back(), tensor.shape.back()},
      [&](std::uint64_t elements) { return elements * bits % 8 != 0; });
}

bool overlap(const Box& a, const Box& b) {
  for (std::size_t d = 0; d < a.shape.size(); ++d) {
    if (std::max(a.corner[d], b.corner[d]) >=
        std::min(a.corner[d] + a.shape[d], b.corner[d] + b.shape[d])) {
      return false;
    }
  }
  return true;
}

// Sweeps along the dimension that is cut finest, so that each box meets few others.
bool any_overlap(std::vector<const Box*>& boxes, const Shape& shape) {
  if (boxes.size() < 2) return false;
  if (shape.empty()) return true;
  const auto parts = [&](std::size_t d) {
    return shape[d] / std::max<std::uint64_t>(1, boxes[0]->shape[d]);
  };
  std::size_t d = 0;
  for (std::size_t other = 1; other < shape.size(); ++other)
    d = parts(other) > parts(d) ? other : d;
  std::ranges::sort(boxes, {}, [d](const Box* box) { return box->corner[d]; });
  for (auto first = boxes.begin(); first != boxes.end(); ++first) {
    const std::uint64_t end = (*first)->corner[d] + (*first)->shape[d];
    for (auto later = first + 1; later != boxes.end() && (*later)->corner[d] < end; ++later) {
      if (overlap(**first, **later)) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<std::string> tiling_fault(const TensorInfo& tensor, std::vector<const Box*> boxes) {
  if (!checked_product(tensor.shape, bit_width(tensor.dtype))) return "has a size that overflows";
  std::uint64_t elements = 0;
  for (const Box* box : boxes) {
    if (!lies_within(*box, tensor.shape)) return "has a piece that lies outside it";
    if (splits_bytes(*box, tensor)) return "has a piece that splits a byte";
    elements += checked_product(box->shape, 1).value_or(0);
  }
  if (any_overlap(boxes, tensor.shape)) return "has pieces that overlap";
  if (boxes.empty() || elements != checked_product(tensor.shape, 1)) {
    return "has elements that no piece holds";
  }
  return std::nullopt;
}

}  // namespace headrace
