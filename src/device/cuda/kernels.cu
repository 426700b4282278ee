#include "device/cuda/kernels.hpp"

#include <algorithm>

#include "device/overflow.hpp"

namespace headrace::device::cuda {
namespace {

constexpr unsigned block_threads = 256;
constexpr unsigned max_blocks = 1024;

// Elements that are dense on both sides. A slot bounds their count.
struct DenseRun {
  const std::byte* source;
  std::byte* target;
  std::uint32_t count;
  Element element;
};

// A kernel argument, so that it needs no GPU memory of its own. It must stay within 4 KiB.
struct DenseBatch {
  static constexpr unsigned capacity = 160;
  DenseRun runs[capacity];
  OverflowFlag* overflow;  // for every run that converts
};

template <class T>
__device__ bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % sizeof(T) == 0;
}

template <class T>
__device__ T load(const std::byte* at) {
  if (is_aligned<T>(at)) return *reinterpret_cast<const T*>(at);
  // Volatile, or the compiler may merge both branches into the aligned access.
  const auto* bytes = reinterpret_cast<const volatile unsigned char*>(at);
  unsigned char copy[sizeof(T)];
  for (unsigned i = 0; i < sizeof(T); ++i) copy[i] = bytes[i];
  T value;
  memcpy(&value, copy, sizeof value);
  return value;
}

template <class T>
__device__ void store(std::byte* at, T value) {
  if (is_aligned<T>(at)) {
    *reinterpret_cast<T*>(at) = value;
    return;
  }
  unsigned char copy[sizeof(T)];
  memcpy(copy, &value, sizeof value);
  auto* bytes = reinterpret_cast<volatile unsigned char*>(at);
  for (unsigned i = 0; i < sizeof(T); ++i) bytes[i] = copy[i];
}

__device__ void cast_element(const std::byte* source, std::byte* target, Element element,
                             OverflowFlag* overflow) {
  float value = 0;
  visit_cast_source(element.from, element.to, [&](auto format) {
    using Format = decltype(format);
    const auto bits = load<typename Format::Bits>(source);
    value = format.decode(bits);
    if (overflow != nullptr && overflows<Format>(bits, overflow_limit(element.to)))
      *overflow = reinterpret_cast<std::uintptr_t>(target);
  });
  visit_cast_target(element.to, [&](auto format) { store(target, format.encode(value)); });
}

__device__ void move_element(const std::byte* source, std::byte* target, Element element,
                             OverflowFlag* overflow) {
  if (element.from != element.to) return cast_element(source, target, element, overflow);
  switch (element.from_width) {
    case 1:
      return store(target, load<std::uint8_t>(source));
    case 2:
      return store(target, load<std::uint16_t>(source));
    case 4:
      return store(target, load<std::uint32_t>(source));
    default:
      return store(target, load<std::uint64_t>(source));
  }
}

__device__ unsigned thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ unsigned thread_count() { return gridDim.x * blockDim.x; }

__device__ void move_run(const DenseRun run, OverflowFlag* overflow) {
  std::uint64_t done = 0;
  if (run.element.from == run.element.to) {  // bytes, which go eight at a time
    done = run.count / 8 * 8;
    for (std::uint64_t i = 8 * thread_index(); i < done; i += 8 * thread_count()) {
      store(run.target + i, load<std::uint64_t>(run.source + i));
    }
  }
  for (std::uint64_t i = done + thread_index(); i < run.count; i += thread_count()) {
    move_element(run.source + i * run.element.from_width, run.target + i * run.element.to_width,
                 run.element, overflow);
  }
}

// Each row of the grid takes one run.
__global__ void scatter(const __grid_constant__ DenseBatch batch) {
  move_run(batch.runs[blockIdx.y], batch.overflow);
}

// `stored` holds the box from `skipped` bytes past its element 0.
__global__ void gather(Direction direction, std::byte* stored, std::uint64_t skipped,
                       std::byte* target, const __grid_constant__ Layout layout,
                       std::uint64_t first, std::uint64_t count, Element element,
                       OverflowFlag* overflow) {
  const bool reads = direction == Direction::read;
  for (std::uint64_t i = thread_index(); i < count; i += thread_count()) {
    const Position at = layout.locate(first + i);
    std::byte* in_file = stored + (at.source - skipped);
    std::byte* in_tensor = target + at.target;
    move_element(reads ? in_file : in_tensor, reads ? in_tensor : in_file, element, overflow);
  }
}

unsigned blocks_for(std::uint64_t steps, unsigned limit) {
  return static_cast<unsigned>(std::clamp<std::uint64_t>(steps / block_threads, 1, limit));
}

}  // namespace

cudaError_t launch_transforms(Direction direction, std::byte* stored, std::uint64_t offset,
                              std::span<const Piece> pieces, cudaStream_t stream) {
  DenseBatch batch{};
  unsigned runs = 0;
  std::uint64_t longest = 0;
  const auto flush = [&] {
    if (runs == 0) return;
    const dim3 grid(blocks_for(longest / 8, 4 * max_blocks / runs), runs);
    scatter<<<grid, block_threads, 0, stream>>>(batch);
    runs = 0;
    longest = 0;
  };
  cudaGetLastError();  // an earlier call's failure is not this one's
  for (const Piece& piece : pieces) {
    if (piece.is_checksum_only()) continue;
    const Transform& transform = piece.transform;
    const Element element = transform.element();
    std::byte* start = stored + (piece.begin() - offset);
    if (transform.layout) {
      gather<<<blocks_for(piece.count, max_blocks), block_threads, 0, stream>>>(
          direction, start, piece.begin() - piece.origin, piece.target, *transform.layout,
          piece.first, piece.count, element, transform.overflow);
      continue;
    }
    // A copy goes as bytes, whatever its elements are.
    const bool copies = piece.is_copy();
    if (!copies && transform.overflow != batch.overflow) {
      flush();
      batch.overflow = transform.overflow;
    }
    const auto count = static_cast<std::uint32_t>(copies ? piece.bytes() : piece.count);
    const bool reads = direction == Direction::read;
    batch.runs[runs++] = {reads ? start : piece.first_target(),
                          reads ? piece.first_target() : start, count,
                          copies ? Element() : element};
    longest = std::max<std::uint64_t>(longest, count);
    if (runs == DenseBatch::capacity) flush();
  }
  flush();
  return cudaGetLastError();
}

}  // namespace headrace::device::cuda
