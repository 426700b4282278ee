#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/dtype.hpp"

namespace headrace {

/// Where memory lives: on the host, or on one GPU.
class DeviceId {
 public:
  /// The host.
  DeviceId() = default;
  static DeviceId cuda(int ordinal);
  /// The reverse of `ordinal`.
  static DeviceId from_ordinal(int ordinal) { return ordinal < 0 ? DeviceId() : cuda(ordinal); }
  /// The calling thread's current GPU. Throws where there is none.
  static DeviceId current_gpu();
  /// The device that holds an address. It does not start CUDA.
  static DeviceId of(const void* address);
  /// Reads "cpu", "cuda:N", or "cuda" for the current GPU.
  static DeviceId parse(std::string_view name);

  bool is_host() const { return ordinal_ < 0; }
  /// The GPU's CUDA ordinal; -1 for the host.
  int ordinal() const { return ordinal_; }
  bool operator==(const DeviceId&) const = default;

 private:
  int ordinal_ = -1;
};

std::string to_string(DeviceId device);

/// A run of bytes on a device. `owner`, where set, keeps them alive.
struct Region {
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  DeviceId device;
  std::shared_ptr<void> owner;

  /// Throws unless the range lies within this region.
  Region subrange(std::uint64_t offset, std::uint64_t length) const;
};

using Shape = std::vector<std::uint64_t>;

/// A tensor's description, without its bytes.
struct TensorInfo {
  std::string name;
  DType dtype = DType::u8;
  Shape shape;

  std::uint64_t bytes() const;
};

/// A tensor in memory. Those that Headrace returns are dense and row-major.
struct Tensor {
  DType dtype = DType::u8;
  Shape shape;
  Region memory;
  /// In bytes, one for each dimension, and possibly negative. Empty means dense and row-major.
  std::vector<std::int64_t> strides;
  /// Where element [0, 0, ...] lies in `memory`, in bytes.
  std::uint64_t offset = 0;
};

/// Python's start:stop:step on one dimension. Negative bounds count from the end, and bounds
/// past either end are clipped. The step must be positive.
struct Slice {
  std::optional<std::int64_t> start;
  std::optional<std::int64_t> stop;
  std::int64_t step = 1;
};

}  // namespace headrace
