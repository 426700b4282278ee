// Copying between pageable host memory and a device through the pipeline, whose threads and pinned
// slots are several times faster than cudaMemcpy's single thread.
#pragma once

#include "engine/runtime.hpp"

namespace headrace::engine {

/// Dense elements at an address.
struct DenseElements {
  std::byte* data = nullptr;
  DType dtype = DType::u8;
};

struct HostCopy {
  Direction direction = Direction::read;  ///< A read copies from the host to the device.
  DenseElements host;
  DenseElements device_memory;  ///< Only a read may convert, and only between floating-point types.
  std::uint64_t count = 0;      ///< Of elements.
  DeviceId device;
  Stream stream = nullptr;  ///< No byte moves before the work queued on it has ended.
};

/// Returns when the copy has ended. The host memory may be a mapped file, whose pages the copy
/// reads in as a program's own reads would, including their SIGBUS if the file was truncated.
Report copy_with_host(Runtime& runtime, const HostCopy& copy);

}  // namespace headrace::engine
