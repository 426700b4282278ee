#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace headrace::device::cuda {

/// Ranges of GPU memory, at any alignment. It is a kernel argument, so it must stay within 4 KiB.
struct SumBatch {
  static constexpr unsigned capacity = 256;
  // NOLINTBEGIN(*-avoid-c-arrays): std::array does not work in device code
  const std::byte* starts[capacity];
  std::uint32_t sizes[capacity];
  // NOLINTEND(*-avoid-c-arrays)
  unsigned count;
};

/// Queues a kernel that writes the CRC32C remainder of each range, unless `remainders` is null.
cudaError_t launch_sums(const SumBatch& batch, std::uint32_t* remainders, cudaStream_t stream);

}  // namespace headrace::device::cuda
