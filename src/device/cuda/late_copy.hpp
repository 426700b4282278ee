#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "device/bounce_buffer.hpp"

namespace headrace::device::cuda {

/// Copies between device and host memory. The list is in pinned host memory.
struct LateCopies {
  struct Copy {
    std::byte* device_memory;
    std::byte* host_memory;
    std::size_t size;
  };

  std::size_t count;
  Copy copies[BounceBuffer::max_copies];  // NOLINT(*-avoid-c-arrays): a kernel reads it
};

/// Queues a kernel that reads the list when it runs. `size` only sizes the grid.
cudaError_t launch_late_copies(const LateCopies* list, bool to_device, std::size_t size,
                               cudaStream_t stream);

}  // namespace headrace::device::cuda
