#include "codec/ans.hpp"
#include "device/cuda/ans_kernels.hpp"
#include "device/cuda/block_crc.cuh"

namespace headrace::device::cuda {
namespace {

namespace ans = codec::ans;
using ans::Word;

static_assert(ans::coders == half_rows * warp_threads &&
              codec::max_planes * warp_threads == crc_threads);

constexpr unsigned window_words = 512;
// The window is checked once for this many symbols.
constexpr unsigned symbols_at_once = 4 * ans::coders;
static_assert(window_words >= ans::max_table_words + ans::state_words);

// One warp's shared memory.
struct PlaneDecoder {
  ans::Ranges ranges;
  std::uint8_t symbol_at[ans::slots];
  // The next words of the block, since waiting for each from global memory would triple the time.
  Word window[window_words];
};

// This is the only read of a block. Past the block's end, the window holds zeros.
__device__ void fill_window(Word* window, std::span<const Word> block, unsigned first) {
  __syncwarp();
#pragma unroll
  for (unsigned row = 0; row < window_words; row += warp_threads) {
    const unsigned i = row + threadIdx.x % warp_threads;
    window[i] = first + i < block.size() ? block[first + i] : Word{0};
  }
  __syncwarp();
}

// Returns the table's words, or 0 if the table is not valid.
__device__ unsigned load_table(PlaneDecoder& own, std::span<const Word> block) {
  const unsigned lane = threadIdx.x % warp_threads;
  fill_window(own.window, block, 0);
  unsigned table_words = lane == 0 ? ans::read_table(own.window, own.ranges) : 0;
  __syncwarp();
  table_words = __shfl_sync(~0U, table_words, 0);
  if (table_words == 0) return 0;
  // The frequent symbols are neighbours, and so go to different lanes.
  for (unsigned symbol = lane; symbol < ans::symbols; symbol += warp_threads) {
    const ans::Range range = own.ranges[symbol];
    for (unsigned i = 0; i < range.frequency; ++i)
      own.symbol_at[range.start + i] = static_cast<std::uint8_t>(symbol);
  }
  __syncwarp();
  return table_words;
}

// Writes symbol i to out[i * stride]. All lanes return whether the block is valid.
__device__ bool decode_plane(PlaneDecoder& own, std::span<const Word> block, std::uint8_t* out,
                             unsigned stride, unsigned count) {
  const unsigned table_words = load_table(own, block);
  if (table_words == 0) return false;
  const unsigned lane = threadIdx.x % warp_threads;
  std::array<std::uint32_t, half_rows> states{
      ans::read_state(lane, own.window + table_words),
      ans::read_state(lane + warp_threads, own.window + table_words)};
  if (!__all_sync(~0U, ans::is_state(states[0]) && ans::is_state(states[1]))) return false;

  const unsigned lanes_below = (1U << lane) - 1;
  unsigned window_start = 0;
  unsigned used = table_words + ans::state_words;  // of the window
  for (unsigned first = 0; first < count; first += symbols_at_once) {
    if (used + symbols_at_once > window_words) {
      window_start += used;
      used = 0;
      fill_window(own.window, block, window_start);
    }
#pragma unroll
    for (unsigned half = 0; half < symbols_at_once / warp_threads; ++half) {
      const unsigned i = first + half * warp_threads + lane;
      std::uint32_t& state = states[half % half_rows];
      // There is no branch here, since a lone warp would pay for each in full.
      const std::uint8_t symbol = own.symbol_at[state % ans::slots];
      const std::uint32_t popped = ans::pop_symbol(state, own.ranges[symbol]);
      state = i < count ? popped : state;
      const bool takes = state < ans::min_state;
      const unsigned takers = __ballot_sync(~0U, takes);
      const Word word = own.window[used + __popc(takers & lanes_below)];
      if (i < count) out[i * stride] = symbol;
      state = takes ? state << ans::word_bits | word : state;
      used += __popc(takers);
    }
  }
  return __all_sync(~0U, states[0] == ans::min_state && states[1] == ans::min_state) &&
         window_start + used == block.size();
}

// Undoes the split into planes. The coded planes lie in `plain` already, at their bytes' places.
template <unsigned Planes>
__device__ void merge(const codec::FrameEntry& entry, const std::uint8_t* stored,
                      std::uint8_t* plain, unsigned size) {
  const std::uint8_t* starts[Planes];
  unsigned strides[Planes];
#pragma unroll
  for (unsigned k = 0; k < Planes; ++k) {
    const bool is_coded = Planes > 1 && entry.sizes[k] > 0;
    starts[k] = is_coded ? plain + k : stored + entry.stored_plane(k, size).offset;
    strides[k] = is_coded ? Planes : 1;
  }
  // The loads of several numbers go first, since the compiler may not move them past a store.
  constexpr unsigned numbers = 16 / Planes;
  const unsigned count = size / Planes;
  for (unsigned first = threadIdx.x; first < count; first += numbers * crc_threads) {
    std::uint8_t bytes[numbers][Planes];
#pragma unroll
    for (unsigned j = 0; j < numbers * Planes; ++j) {
      const unsigned i = first + j / Planes * crc_threads;
      bytes[j / Planes][j % Planes] = i < count ? starts[j % Planes][i * strides[j % Planes]] : 0;
    }
#pragma unroll
    for (unsigned j = 0; j < numbers * Planes; ++j) {
      const unsigned i = first + j / Planes * crc_threads;
      const std::uint8_t* number = bytes[j / Planes];
      const unsigned k = j % Planes;
      if (i >= count) continue;
      plain[i * Planes + k] =
          Planes == 1 ? number[0] : number[k] >> 1 | number[(k + 1) % Planes] << 7;
    }
  }
}

__device__ codec::Verdict decode_frame(const CodedFrame& frame, const std::byte* stored,
                                       std::uint8_t* plain) {
  __shared__ PlaneDecoder decoders[codec::max_planes];
  const codec::FrameEntry& entry = frame.entry;
  const unsigned size = frame.plain_size;
  if (block_crc32c(stored, entry.stored_size(size)) != entry.crc)
    return codec::Verdict::wrong_checksum;

  const unsigned k = threadIdx.x / warp_threads;
  bool is_valid = true;
  if (k < entry.planes && entry.sizes[k] > 0) {
    const Extent place = entry.stored_plane(k, size);
    const std::span block(reinterpret_cast<const Word*>(stored + place.offset),
                          place.size / sizeof(Word));
    is_valid = place.size % sizeof(Word) == 0 &&
               decode_plane(decoders[k], block, plain + k, entry.planes, size / entry.planes);
  }
  if (!__syncthreads_and(is_valid)) return codec::Verdict::undecodable;

  const auto* bytes = reinterpret_cast<const std::uint8_t*>(stored);
  if (entry.is_raw()) {
    merge<1>(entry, bytes, plain, size);
  } else if (entry.planes == 2) {
    merge<2>(entry, bytes, plain, size);
  } else if (entry.planes == 4) {
    merge<4>(entry, bytes, plain, size);
  } else if (entry.planes == 8) {
    merge<8>(entry, bytes, plain, size);
  }
  return codec::Verdict::sound;
}

__global__ void __launch_bounds__(crc_threads, 3) decode(CodedFrame* frames, std::byte* scratch) {
  __shared__ alignas(CodedFrame) std::byte copy[sizeof(CodedFrame)];  // each read crosses the link
  auto& frame = *reinterpret_cast<CodedFrame*>(copy);
  if (threadIdx.x == 0) frame = frames[blockIdx.x];
  __syncthreads();
  auto* plain = reinterpret_cast<std::uint8_t*>(scratch + frame.plain_offset);
  const codec::Verdict verdict = decode_frame(frame, scratch + frame.stored_offset, plain);
  if (verdict == codec::Verdict::sound) return;
  if (threadIdx.x == 0) frames[blockIdx.x].verdict = verdict;
  for (unsigned i = threadIdx.x; i < frame.plain_size; i += crc_threads) plain[i] = 0;
}

}  // namespace

cudaError_t launch_decode(std::span<CodedFrame> frames, std::byte* scratch, cudaStream_t stream) {
  cudaGetLastError();  // an earlier call's failure is not this one's
  decode<<<frames.size(), crc_threads, 0, stream>>>(frames.data(), scratch);
  return cudaGetLastError();
}

}  // namespace headrace::device::cuda
