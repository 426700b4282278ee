#include "engine/strides.hpp"

#include <algorithm>
#include <utility>

#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::engine {

Shape addressable_shape(const Shape& shape, DType dtype) {
  const unsigned bits = bit_width(dtype);
  if (bits >= 8) return shape;
  if (shape.empty() || shape.back() * bits % 8 != 0) return {TensorInfo{"", dtype, shape}.bytes()};
  Shape units = shape;
  units.back() = shape.back() * bits / 8;
  return units;
}

DType addressable_dtype(DType dtype) { return bit_width(dtype) < 8 ? DType::u8 : dtype; }

std::vector<std::int64_t> dense_strides(const Shape& shape, std::uint64_t width) {
  std::vector<std::int64_t> strides(shape.size());
  for (std::size_t d = shape.size(); d-- > 0; width *= shape[d])
    strides[d] = static_cast<std::int64_t>(width);
  return strides;
}

Footprint check_tensor(Direction direction, std::string_view name, const Tensor& target) {
  const bool is_filled = direction == Direction::read;
  const auto reject = [&](std::string_view cause) {
    fail(ErrorKind::argument, "{} {} {}", is_filled ? "the target" : "tensor", quote(name), cause);
  };
  const std::uint64_t bytes = TensorInfo{std::string(name), target.dtype, target.shape}.bytes();
  if (bytes == 0) return {target.memory.device};
  if (target.memory.data == nullptr) reject("has no memory");
  const Shape shape = addressable_shape(target.shape, target.dtype);
  const std::uint64_t width = bit_width(addressable_dtype(target.dtype)) / 8;
  const auto strides = target.strides.empty() ? dense_strides(shape, width) : target.strides;
  if (strides.size() != shape.size()) reject("does not have one stride for each dimension");

  std::vector<std::pair<std::uint64_t, std::size_t>> by_stride;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const auto stride = static_cast<std::uint64_t>(strides[d]);
    if (shape[d] > 1) by_stride.emplace_back(strides[d] < 0 ? 0 - stride : stride, d);
  }
  std::ranges::sort(by_stride);
  std::uint64_t span = width;
  std::uint64_t below = 0;  // how far the tensor reaches before element 0
  for (const auto& [stride, d] : by_stride) {
    if (is_filled && stride < span)
      reject("has strides that make its elements overlap, as an expanded view does");
    const std::uint64_t reach = checked_multiply(stride, shape[d] - 1).value_or(UINT64_MAX);
    if (__builtin_add_overflow(span, reach, &span)) reject("does not fit in its memory");
    if (strides[d] < 0) below += reach;
  }
  const std::uint64_t size = target.memory.size;
  if (below > target.offset || span > size || target.offset - below > size - span)
    reject("does not fit in its memory");
  const std::uintptr_t begin =
      reinterpret_cast<std::uintptr_t>(target.memory.data) + target.offset - below;
  return {target.memory.device, begin, begin + span, span == bytes};
}

}  // namespace headrace::engine
