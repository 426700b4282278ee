// CRC32C by a block of threads. Neighbouring threads read neighbouring words, so that the reads
// coalesce, and each sums its own words as if the others were zero. XOR then joins the results.
#pragma once

#include "util/crc32c.hpp"

namespace headrace::device::cuda {

/// A kernel that calls `block_remainder` has this many threads in a block.
inline constexpr unsigned crc_threads = 256;
inline constexpr unsigned warp_threads = 32;

struct CrcTables {
  // Moves a remainder past one word of every thread, by each of its four bytes.
  std::uint32_t stride[4][256];
  // Entry n moves a remainder past n + 1 words.
  std::uint32_t ending[crc_threads];
};

constexpr CrcTables make_crc_tables() {
  CrcTables tables{};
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

static __device__ const CrcTables crc_tables = make_crc_tables();

static __device__ std::uint32_t feed_crc(std::uint32_t remainder, const std::byte* bytes,
                                         unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    remainder ^= static_cast<std::uint32_t>(bytes[i]);
    for (int bit = 0; bit < 8; ++bit) remainder = crc_times_x(remainder);
  }
  return remainder;
}

/// Carries `initial` on through the bytes, which may have any alignment. All threads of the block
/// call it, once in a kernel, and all get the result.
static __device__ std::uint32_t block_remainder(const std::byte* start, unsigned size,
                                                std::uint32_t initial) {
  __shared__ std::uint32_t stride[4][256];
  __shared__ std::uint32_t of_warps[crc_threads / warp_threads];
  static_assert(crc_threads == 256, "each thread copies one column");
  for (unsigned byte = 0; byte < 4; ++byte) {
    stride[byte][threadIdx.x] = crc_tables.stride[byte][threadIdx.x];
  }
  __syncthreads();

  const unsigned head =
      min(size, static_cast<unsigned>(0 - reinterpret_cast<uintptr_t>(start)) % 4);
  const unsigned count = (size - head) / 4;
  const auto* words = reinterpret_cast<const std::uint32_t*>(start + head);
  // The remainder of the unaligned head is carried on by adding it to the first word.
  std::uint32_t own = threadIdx.x == 0 ? feed_crc(initial, start, head) : 0;
  if (threadIdx.x < count) {
    own ^= words[threadIdx.x];
#pragma unroll 16
    for (unsigned i = threadIdx.x + crc_threads; i < count; i += crc_threads) {
      own = words[i] ^ stride[0][own & 0xff] ^ stride[1][own >> 8 & 0xff] ^
            stride[2][own >> 16 & 0xff] ^ stride[3][own >> 24];
    }
    own = crc_multiply(own, crc_tables.ending[(count - 1 - threadIdx.x) % crc_threads]);
  }
  for (unsigned lanes = warp_threads / 2; lanes > 0; lanes /= 2) {
    own ^= __shfl_xor_sync(~0U, own, lanes);
  }
  if (threadIdx.x % warp_threads == 0) of_warps[threadIdx.x / warp_threads] = own;
  __syncthreads();
  std::uint32_t total = 0;
  for (const std::uint32_t of_warp : of_warps) total ^= of_warp;
  return feed_crc(total, start + head + 4 * count, (size - head) % 4);
}

static __device__ std::uint32_t block_crc32c(const std::byte* start, unsigned size) {
  return ~block_remainder(start, size, ~0U);
}

}  // namespace headrace::device::cuda
