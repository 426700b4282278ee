// Encoding takes two kernels, since a frame's place is known only once all frames have their sizes.
// The first codes each plane into the work buffer, and the second assembles the frames.
#include "codec/ans.hpp"
#include "device/cuda/ans_kernels.hpp"
#include "device/cuda/block_crc.cuh"

namespace headrace::device::cuda {
namespace {

namespace ans = codec::ans;
using ans::Word;
using codec::NoiseTest;

static_assert(ans::symbols == crc_threads, "each thread owns one count");

// Plane k of a frame, read from the frame's plain bytes.
struct Plane {
  const std::uint8_t* plain;
  unsigned planes;
  unsigned k;

  __device__ std::uint8_t operator[](unsigned i) const {
    const std::uint8_t* number = plain + i * planes;
    return (number[k] << 8 | number[(k - 1) & (planes - 1)]) >> (planes == 1 ? 8 : 7);
  }
};

// Each plane's block ends where the plane would, if the work buffer held the frames' planes.
__device__ Word* end_of_block(const CodedFrame& frame, unsigned k, std::byte* work) {
  const unsigned end = (k + 1) * (frame.plain_size / frame.entry.planes);
  return reinterpret_cast<Word*>(work) + (frame.plain_offset + end) / sizeof(Word);
}

// All threads count `count` symbols, `stride` apart.
__device__ void count_symbols(Plane plane, unsigned count, unsigned stride, ans::Counts& counts) {
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < count; i += crc_threads)
    atomicAdd(&counts[plane[i * stride]], 1);
  __syncthreads();
}

// All threads call it, and all get the answer.
__device__ bool is_noise(Plane plane, unsigned count, ans::Counts& counts) {
  __shared__ std::uint32_t equal_pairs[codec::max_planes];
  if (!NoiseTest::applies(count)) return false;
  if (threadIdx.x == 0) equal_pairs[plane.k] = 0;
  count_symbols(plane, NoiseTest::samples, NoiseTest::stride(count), counts);
  atomicAdd(&equal_pairs[plane.k], counts[threadIdx.x] * (counts[threadIdx.x] - 1) / 2);
  __syncthreads();
  return NoiseTest::is_noise(equal_pairs[plane.k]);
}

// A symbol's range, and 2^32 / frequency rounded down, which replaces the division.
struct alignas(8) Step {
  ans::Range range;
  std::uint32_t reciprocal;
};

// One warp's shared memory.
struct PlaneEncoder {
  ans::Counts counts;
  ans::Ranges ranges;
  // The last step has all the slots, and so changes nothing. It stands in past the plane's end.
  Step steps[ans::symbols + 1];
};

// Returns the table's words.
__device__ unsigned fit_steps(PlaneEncoder& own, unsigned count) {
  const unsigned lane = threadIdx.x % warp_threads;
  const unsigned table_words = lane == 0 ? ans::fit_ranges(own.counts, count, own.ranges) : 0;
  __syncwarp();
  for (unsigned symbol = lane; symbol <= ans::symbols; symbol += warp_threads) {
    const ans::Range range = symbol < ans::symbols ? own.ranges[symbol] : ans::Range{0, ans::slots};
    own.steps[symbol] = {range, ~0U / max(1U, unsigned{range.frequency})};
  }
  __syncwarp();
  return __shfl_sync(~0U, table_words, 0);
}

// As ans::push_symbol. A state is below 2^31, so the quotient is right or one too small.
__device__ std::uint32_t push_step(std::uint32_t state, Step step) {
  std::uint32_t quotient = __umulhi(state, step.reciprocal);
  quotient += state - quotient * step.range.frequency >= step.range.frequency ? 1 : 0;
  return state + step.range.start + quotient * (ans::slots - step.range.frequency);
}

// One warp writes a plane's block downwards from `end`. Returns the block's size in bytes, or 0 if
// coding does not pay.
__device__ unsigned encode_plane(PlaneEncoder& own, Plane plane, unsigned count, Word* end) {
  const unsigned lane = threadIdx.x % warp_threads;
  const unsigned lanes_below = (1U << lane) - 1;
  const unsigned table_words = fit_steps(own, count);
  const unsigned header_words = table_words + ans::state_words;
  const unsigned max_words = codec::max_compressed_size(count) / sizeof(Word);

  // This many half rows are loaded while the previous ones are coded, so that the warp never waits
  // for memory. An index below 0 wraps, and so lies past the plane's end too.
  constexpr unsigned halves = 4 * half_rows;
  const auto load_rows = [&](unsigned last) {
    std::array<unsigned, halves> symbols;
#pragma unroll
    for (unsigned half = 0; half < halves; ++half) {
      const unsigned i = last - (half + 1) * warp_threads + lane;
      const unsigned symbol = plane[min(i, count - 1)];
      symbols[half] = i < count ? symbol : ans::symbols;
    }
    return symbols;
  };
  std::array<std::uint32_t, half_rows> states{ans::min_state, ans::min_state};
  unsigned words = 0;
  unsigned last = align_up(count, halves * warp_threads);
  for (auto symbols = load_rows(last); last > 0;) {
    Step steps[halves];
#pragma unroll
    for (unsigned half = 0; half < halves; ++half) steps[half] = own.steps[symbols[half]];
    last -= halves * warp_threads;
    symbols = load_rows(last);
#pragma unroll
    for (unsigned half = 0; half < halves; ++half) {
      const Step step = steps[half];
      std::uint32_t& state = states[(half + 1) % half_rows];
      const bool spills = ans::must_spill(state, step.range);
      const unsigned spillers = __ballot_sync(~0U, spills);
      words += __popc(spillers);
      const unsigned below_end = words - __popc(spillers & lanes_below);
      if (spills & (words <= max_words)) *(end - below_end) = static_cast<Word>(state);
      state = push_step(spills ? state >> ans::word_bits : state, step);
    }
  }
  words += header_words;
  if (words > max_words) return 0;
  ans::write_state(states[0], lane, end - words + table_words);
  ans::write_state(states[1], lane + warp_threads, end - words + table_words);
  if (lane == 0) ans::write_table(own.ranges, end - words);
  return words * sizeof(Word);
}

// The block's copy of its frame, since each read of the original crosses the link.
__device__ CodedFrame& load_frame(const CodedFrame* frames) {
  __shared__ alignas(CodedFrame) std::byte copy[sizeof(CodedFrame)];
  auto& frame = *reinterpret_cast<CodedFrame*>(copy);
  if (threadIdx.x == 0) frame = frames[blockIdx.x];
  __syncthreads();
  return frame;
}

__global__ void __launch_bounds__(crc_threads, 3)
    encode(CodedFrame* frames, const std::uint8_t* all_plain, std::byte* work,
           std::uint32_t* stored_sizes) {
  __shared__ PlaneEncoder encoders[codec::max_planes];
  CodedFrame& frame = load_frame(frames);
  codec::FrameEntry& entry = frame.entry;
  const std::uint8_t* plain = all_plain + frame.plain_offset;
  const unsigned count = frame.plain_size / entry.planes;
  const unsigned own = threadIdx.x / warp_threads;
  bool codes = false;
  for (unsigned k = 0; k < entry.planes; ++k) {
    if (is_noise({plain, entry.planes, k}, count, encoders[k].counts)) continue;
    count_symbols({plain, entry.planes, k}, count, 1, encoders[k].counts);
    codes = codes || k == own;
  }
  if (codes) {
    const unsigned size = encode_plane(encoders[own], {plain, entry.planes, own}, count,
                                       end_of_block(frame, own, work));
    if (threadIdx.x % warp_threads == 0) entry.sizes[own] = static_cast<std::uint16_t>(size);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (entry.stored_size(frame.plain_size) >= frame.plain_size) entry.sizes = {};
  stored_sizes[blockIdx.x] = entry.stored_size(frame.plain_size);
  frames[blockIdx.x].entry = entry;
}

// All threads copy the plane, and pad it with zeros.
__device__ void put_plane(Plane plane, unsigned count, std::byte* out) {
  auto* words = reinterpret_cast<std::uint32_t*>(out);
#pragma unroll 4
  for (unsigned i = 4 * threadIdx.x; i < align_up(count, codec::frame_alignment);
       i += 4 * crc_threads) {
    std::uint32_t word = 0;
    for (unsigned j = 0; j < 4; ++j)
      word |= i + j < count ? std::uint32_t{plane[i + j]} << 8 * j : 0;
    words[i / 4] = word;
  }
}

__global__ void __launch_bounds__(crc_threads, 4)
    assemble(CodedFrame* frames, const std::uint8_t* all_plain, std::byte* work,
             const std::uint32_t* stored_sizes, std::byte* all_stored) {
  __shared__ std::uint32_t offset;
  if (threadIdx.x == 0) offset = 0;
  const CodedFrame& frame = load_frame(frames);
  const codec::FrameEntry& entry = frame.entry;
  for (unsigned i = threadIdx.x; i < blockIdx.x; i += crc_threads)
    atomicAdd(&offset, stored_sizes[i]);
  __syncthreads();
  std::byte* stored = all_stored + offset;
  const unsigned planes = entry.stored_planes();
  for (unsigned k = 0; k < planes; ++k) {
    const auto* end = reinterpret_cast<const std::uint8_t*>(end_of_block(frame, k, work));
    const Extent place = entry.stored_plane(k, frame.plain_size);
    put_plane(entry.sizes[k] > 0 ? Plane{end - place.size, 1, 0}
                                 : Plane{all_plain + frame.plain_offset, planes, k},
              place.size, stored + place.offset);
  }
  __syncthreads();
  const std::uint32_t crc = block_crc32c(stored, stored_sizes[blockIdx.x]);
  if (threadIdx.x == 0) frames[blockIdx.x].entry.crc = crc;
}

}  // namespace

cudaError_t launch_encode(std::span<CodedFrame> frames, const EncodeBuffers& buffers,
                          cudaStream_t stream) {
  const auto* plain = reinterpret_cast<const std::uint8_t*>(buffers.plain.data());
  auto* stored_sizes = reinterpret_cast<std::uint32_t*>(buffers.work.data());
  std::byte* work = buffers.work.data() + EncodeBuffers::work_extra;
  cudaGetLastError();  // an earlier call's failure is not this one's
  encode<<<frames.size(), crc_threads, 0, stream>>>(frames.data(), plain, work, stored_sizes);
  assemble<<<frames.size(), crc_threads, 0, stream>>>(frames.data(), plain, work, stored_sizes,
                                                      buffers.stored.data());
  return cudaGetLastError();
}

}  // namespace headrace::device::cuda
