// Where a tensor's elements lie in memory.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "direction.hpp"
#include "headrace/tensor.hpp"
#include "transform.hpp"

namespace headrace {

/// The shape in units of whole bytes or more: a packed dtype's last dimension counts bytes.
Shape addressable_shape(const Shape& shape, DType dtype);

/// The dtype of those units.
DType addressable_dtype(DType dtype);

/// Row-major strides, in bytes.
std::vector<std::int64_t> dense_strides(const Shape& shape, std::uint64_t width);

/// The addresses that a target covers.
struct Footprint {
  DeviceId device;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool is_solid = false;  ///< Every byte between them is the target's.
};

/// Throws unless it lies within its region, and, to be read into, its elements are distinct.
Footprint check_tensor(Direction direction, std::string_view name, const Tensor& target);

}  // namespace headrace
