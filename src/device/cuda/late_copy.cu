#include "device/cuda/late_copy.hpp"

#include <algorithm>
#include <cstdint>

namespace headrace::device::cuda {
namespace {

constexpr unsigned late_threads = 256;

// Copies as number `thread` of `threads`. The loads bypass the GPU's caches, which may hold an
// earlier step's bytes.
__device__ void copy_share(unsigned char* to, const unsigned char* from, std::size_t size,
                           std::size_t thread, std::size_t threads) {
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  const bool has_words = (address - reinterpret_cast<std::uintptr_t>(from)) % 16 == 0;
  const std::size_t head = has_words ? min(size, (16 - address % 16) % 16) : size;
  const std::size_t tail = head + (size - head) / 16 * 16;
  for (std::size_t at = thread; at < head; at += threads) to[at] = __ldcv(from + at);
  if (tail + thread < size) to[tail + thread] = __ldcv(from + tail + thread);
  for (std::size_t at = head + 16 * thread; at < tail; at += 16 * threads)
    *reinterpret_cast<uint4*>(to + at) = __ldcv(reinterpret_cast<const uint4*>(from + at));
}

// The blocks form teams, each of which takes one copy at a time.
__global__ void late_copy(const volatile LateCopies* list, bool to_device) {
  __shared__ unsigned count;
  __shared__ std::uintptr_t words[3];
  if (threadIdx.x == 0) count = static_cast<unsigned>(list->count);
  __syncthreads();
  const unsigned team_size = max(1U, gridDim.x / max(1U, count));
  for (unsigned i = blockIdx.x / team_size; i < count; i += gridDim.x / team_size) {
    if (threadIdx.x < 3)
      words[threadIdx.x] =
          reinterpret_cast<const volatile std::uintptr_t*>(&list->copies[i])[threadIdx.x];
    __syncthreads();
    copy_share(reinterpret_cast<unsigned char*>(words[to_device ? 0 : 1]),
               reinterpret_cast<const unsigned char*>(words[to_device ? 1 : 0]), words[2],
               blockIdx.x % team_size * late_threads + threadIdx.x, team_size * late_threads);
    __syncthreads();
  }
}

}  // namespace

cudaError_t launch_late_copies(const LateCopies* list, bool to_device, std::size_t size,
                               cudaStream_t stream) {
  const auto blocks =
      static_cast<unsigned>(std::clamp<std::size_t>(size / 16 / late_threads, 1, 64));
  cudaGetLastError();  // an earlier call's failure is not this one's
  late_copy<<<blocks, late_threads, 0, stream>>>(list, to_device);
  return cudaGetLastError();
}

}  // namespace headrace::device::cuda
