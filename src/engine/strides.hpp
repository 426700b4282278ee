// Where a tensor's elements lie in memory.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "device/transform.hpp"
#include "headrace/load.hpp"
#include "headrace/tensor.hpp"
#include "util/error.hpp"
#include "util/extent.hpp"

namespace headrace::engine {

/// The shape in addressable units. For a sub-byte dtype, the last dimension then counts bytes.
Shape addressable_shape(const Shape& shape, DType dtype);

/// The dtype of the units of `addressable_shape`.
DType addressable_dtype(DType dtype);

/// Row-major strides, in bytes.
std::vector<std::int64_t> dense_strides(const Shape& shape, std::uint64_t width);

/// The range of addresses that a tensor covers.
struct Footprint {
  DeviceId device;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool is_contiguous = false;  ///< Every byte in the range belongs to the tensor.
};

/// Throws unless the tensor lies within its region. For a read, its elements must not overlap
/// either.
Footprint check_tensor(Direction direction, std::string_view name, const Tensor& target);

/// Throws if a job names a stream for memory on several GPUs. The keys are devices' ordinals.
void check_one_stream(const auto& by_device, Stream stream, std::string_view what) {
  const std::size_t gpus = by_device.size() - by_device.count(DeviceId().ordinal());
  if (gpus > 1 && stream != nullptr) {
    fail(ErrorKind::argument, "a stream belongs to one GPU, but the {} are on {}", what, gpus);
  }
}

}  // namespace headrace::engine
