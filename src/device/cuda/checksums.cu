#include "device/cuda/block_crc.cuh"
#include "device/cuda/checksums.hpp"

namespace headrace::device::cuda {
namespace {

// A block of threads takes one range.
__global__ void __launch_bounds__(crc_threads)
    sum(const __grid_constant__ SumBatch batch, std::uint32_t* remainders) {
  const std::uint32_t remainder =
      block_remainder(batch.starts[blockIdx.x], batch.sizes[blockIdx.x], 0);
  if (threadIdx.x == 0 && remainders != nullptr) remainders[blockIdx.x] = remainder;
}

}  // namespace

cudaError_t launch_sums(const SumBatch& batch, std::uint32_t* remainders, cudaStream_t stream) {
  cudaGetLastError();  // an earlier call's failure is not this one's
  sum<<<batch.count, crc_threads, 0, stream>>>(batch, remainders);
  return cudaGetLastError();
}

}  // namespace headrace::device::cuda
