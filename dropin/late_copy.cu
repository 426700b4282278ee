#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace headrace::dropin {
namespace {

constexpr unsigned block_threads = 256;

// Copies between device and host memory. `control` holds the device address, the host address and
// the size. Both addresses must have the same offset from a multiple of 16.
__global__ void late_copy(const volatile std::uintptr_t* control, bool to_device) {
  __shared__ std::uintptr_t words[3];
  if (threadIdx.x < 3) words[threadIdx.x] = control[threadIdx.x];
  __syncthreads();
  auto* to = reinterpret_cast<unsigned char*>(words[to_device ? 0 : 1]);
  const auto* from = reinterpret_cast<const unsigned char*>(words[to_device ? 1 : 0]);
  const std::size_t size = words[2];
  const std::size_t head = min(size, (16 - words[0] % 16) % 16);
  const std::size_t tail = head + (size - head) / 16 * 16;
  const std::size_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread < head) to[thread] = __ldcv(from + thread);
  if (tail + thread < size) to[tail + thread] = __ldcv(from + tail + thread);
  for (std::size_t at = head + 16 * thread; at < tail; at += 16 * gridDim.x * blockDim.x) {
    *reinterpret_cast<uint4*>(to + at) = __ldcv(reinterpret_cast<const uint4*>(from + at));
  }
}

}  // namespace

cudaError_t launch_late_copy(const void* control, bool to_device, std::size_t max_size,
                             cudaStream_t stream) {
  const auto blocks =
      static_cast<unsigned>(std::clamp<std::size_t>(max_size / 16 / block_threads, 1, 64));
  cudaGetLastError();  // clear any error left by an earlier call
  late_copy<<<blocks, block_threads, 0, stream>>>(static_cast<const std::uintptr_t*>(control),
                                                  to_device);
  return cudaGetLastError();
}

}  // namespace headrace::dropin
