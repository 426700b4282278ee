// The kernels that gather a dataset's batch. Up to a warp of neighbouring threads shares one
// stretch of a record, so that accesses coalesce. Each thread computes where its record lies, so no
// list of records comes from the host.
#include "device/cuda/gather.hpp"

#include <algorithm>
#include <bit>

namespace headrace::device::cuda {
namespace {

constexpr unsigned block_threads = 256;
constexpr std::uint64_t max_blocks = 16384;
constexpr unsigned copied_by_a_thread = 8;
constexpr unsigned converted_by_a_thread = 16;

// The kernel's argument, which must stay within 4 KiB. One launch serves the records at positions
// from `begin` to the end of its last run.
struct Launch {
  static constexpr std::size_t max_runs = 224;

  RecordGather how;
  std::uint32_t lanes;      // threads on a stretch
  std::uint32_t stretches;  // of a record
  std::uint64_t begin;
  std::size_t runs;
  std::uint64_t lasts[max_runs];
  Normalization normalizations[RecordGather::max_channels];
};

template <unsigned MaxElements, class Move>
__device__ void each_tile(const Launch& launch, Move move) {
  const RecordGather& how = launch.how;
  const std::uint64_t thread = std::uint64_t{blockIdx.x} * block_threads + threadIdx.x;
  const std::uint64_t at_once = std::uint64_t{gridDim.x} * (block_threads / launch.lanes);
  for (std::uint64_t n = thread / launch.lanes; n < how.count * launch.stretches; n += at_once) {
    const std::uint64_t record = n / launch.stretches;
    const std::uint64_t position = how.shuffle.source_of(how.first + record);
    if (launch.runs > 0 && (position < launch.begin || position > launch.lasts[launch.runs - 1]))
      continue;
    const std::uint64_t stretch = n - record * launch.stretches;
    move(Tile<MaxElements>{how.find(position, launch.lasts, launch.runs), how.target_of(record),
                           stretch * launch.lanes * MaxElements + threadIdx.x % launch.lanes,
                           launch.lanes});
  }
}

template <class Word>
__global__ void __launch_bounds__(block_threads) copy(const __grid_constant__ Launch launch) {
  each_tile<copied_by_a_thread>(launch, [&](const Tile<copied_by_a_thread>& tile) {
    Word words[copied_by_a_thread];
    tile.each(launch.how, [&](auto k, auto i) { words[k] = tile.in<Word>(i); });
    tile.each(launch.how, [&](auto k, auto i) { tile.out(i, words[k]); });
  });
}

__global__ void __launch_bounds__(block_threads) convert(const __grid_constant__ Launch launch) {
  // Kernel arguments are slow to read when neighbouring threads want different ones.
  __shared__ Normalization normalizations[RecordGather::max_channels];
  static_assert(RecordGather::max_channels <= block_threads);
  if (threadIdx.x < launch.how.channels)
    normalizations[threadIdx.x] = launch.normalizations[threadIdx.x];
  __syncthreads();
  each_tile<converted_by_a_thread>(launch,
                                   [&](auto tile) { tile.convert(launch.how, normalizations); });
}

using Kernel = void (*)(Launch);

// A copy goes in the widest words that all its addresses allow.
Kernel copy_in_words(RecordGather& how) {
  const std::uint64_t bytes = std::uint64_t{how.elements} * how.element.from_width;
  const std::uint64_t step = std::uint64_t{how.step} * how.element.from_width;
  const int shift = std::countr_zero(bytes | step | reinterpret_cast<std::uintptr_t>(how.ring) |
                                     reinterpret_cast<std::uintptr_t>(how.target) | 16U);
  how.elements = static_cast<std::uint32_t>(bytes >> shift);
  how.step = static_cast<std::uint32_t>(step >> shift);
  how.element.from_width = how.element.to_width = static_cast<std::uint8_t>(1U << shift);
  const Kernel kernels[]{copy<std::uint8_t>, copy<std::uint16_t>, copy<std::uint32_t>, copy<uint2>,
                         copy<uint4>};
  return kernels[shift];
}

}  // namespace

cudaError_t launch_gather(const Gather& gather, cudaStream_t stream) {
  Launch launch{gather.records};
  const bool copies = launch.how.is_copy();
  const Kernel kernel = copies ? copy_in_words(launch.how) : convert;
  const std::uint32_t threads =
      (launch.how.elements - 1) / (copies ? copied_by_a_thread : converted_by_a_thread) + 1;
  launch.lanes = std::min(32U, std::bit_ceil(threads));
  launch.stretches = (threads - 1) / launch.lanes + 1;
  std::ranges::copy(gather.normalizations, launch.normalizations);
  const auto blocks = static_cast<unsigned>(std::min(
      max_blocks, (launch.how.count * launch.stretches * launch.lanes - 1) / block_threads + 1));

  cudaGetLastError();  // an earlier call's failure is not this one's
  for (auto lasts = gather.lasts;; launch.begin = launch.lasts[launch.runs - 1] + 1) {
    launch.runs = std::min(lasts.size(), Launch::max_runs);
    std::ranges::copy(lasts.first(launch.runs), launch.lasts);
    kernel<<<blocks, block_threads, 0, stream>>>(launch);
    lasts = lasts.subspan(launch.runs);
    if (lasts.empty()) return cudaGetLastError();
  }
}

}  // namespace headrace::device::cuda
