// CRC32C on the GPU. A block of threads takes one range. Neighbouring threads read neighbouring
// words, so that the reads coalesce, and each sums its own words as if the others were zero. XOR
// then joins the results.
#include "device/cuda/checksums.hpp"
#include "util/crc32c.hpp"

namespace headrace::device::cuda {
namespace {

constexpr unsigned threads = 256;
constexpr unsigned warp_threads = 32;

struct Tables {
  // Moves a remainder past one word of every thread, by each of its four bytes.
  std::uint32_t stride[4][256];
  // Entry n moves a remainder past n + 1 words.
  std::uint32_t ending[threads];
};

constexpr Tables make_tables() {
  Tables tables{};
  std::uint32_t factor = 0x80000000U;
  for (std::uint32_t& ending : tables.ending) {
    for (int bit = 0; bit < 32; ++bit) factor = crc_times_x(factor);
    ending = factor;
  }
  for (unsigned byte = 0; byte < 4; ++byte) {
    for (std::uint32_t value = 0; value < 256; ++value) {
      tables.stride[byte][value] = crc_multiply(value << 8 * byte, factor);
    }
  }
  return tables;
}

__device__ const Tables tables = make_tables();

__device__ std::uint32_t feed(std::uint32_t remainder, const std::byte* bytes, unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    remainder ^= static_cast<std::uint32_t>(bytes[i]);
    for (int bit = 0; bit < 8; ++bit) remainder = crc_times_x(remainder);
  }
  return remainder;
}

__global__ void __launch_bounds__(threads)
    sum(const __grid_constant__ SumBatch batch, std::uint32_t* remainders) {
  __shared__ std::uint32_t stride[4][256];
  __shared__ std::uint32_t of_warps[threads / warp_threads];
  static_assert(threads == 256, "each thread copies one column");
  for (unsigned byte = 0; byte < 4; ++byte) {
    stride[byte][threadIdx.x] = tables.stride[byte][threadIdx.x];
  }
  __syncthreads();

  const std::byte* start = batch.starts[blockIdx.x];
  const unsigned size = batch.sizes[blockIdx.x];
  const unsigned head =
      min(size, static_cast<unsigned>(0 - reinterpret_cast<uintptr_t>(start)) % 4);
  const unsigned count = (size - head) / 4;
  const auto* words = reinterpret_cast<const std::uint32_t*>(start + head);
  // The remainder of the unaligned head is carried on by adding it to the first word.
  const std::uint32_t of_head = threadIdx.x == 0 ? feed(0, start, head) : 0;

  std::uint32_t own = 0;
  if (threadIdx.x < count) {
    own = words[threadIdx.x] ^ of_head;
#pragma unroll 16
    for (unsigned i = threadIdx.x + threads; i < count; i += threads) {
      own = words[i] ^ stride[0][own & 0xff] ^ stride[1][own >> 8 & 0xff] ^
            stride[2][own >> 16 & 0xff] ^ stride[3][own >> 24];
    }
    own = crc_multiply(own, tables.ending[(count - 1 - threadIdx.x) % threads]);
  }
  for (unsigned lanes = warp_threads / 2; lanes > 0; lanes /= 2) {
    own ^= __shfl_xor_sync(~0U, own, lanes);
  }
  if (threadIdx.x % warp_threads == 0) of_warps[threadIdx.x / warp_threads] = own;
  __syncthreads();
  if (threadIdx.x != 0) return;
  std::uint32_t total = count == 0 ? of_head : 0;
  for (const std::uint32_t of_warp : of_warps) total ^= of_warp;
  remainders[blockIdx.x] = feed(total, start + head + 4 * count, (size - head) % 4);
}

}  // namespace

cudaError_t launch_sums(const SumBatch& batch, std::uint32_t* remainders, cudaStream_t stream) {
  cudaGetLastError();  // an earlier call's failure is not this one's
  sum<<<batch.count, threads, 0, stream>>>(batch, remainders);
  return cudaGetLastError();
}

}  // namespace headrace::device::cuda
