#include "device/cuda/moves.hpp"

#include <algorithm>

#include "device/cuda/kernels.hpp"

namespace headrace::device::cuda {
namespace {

// A copy has a fixed cost of some microseconds, so many small ones go as one, and a kernel
// scatters them.
constexpr std::uint64_t min_bytes_for_own_copy = 512 * KiB;
constexpr std::size_t max_small_copies = 3;

bool is_large_copy(const Piece& piece) {
  return piece.is_copy() && piece.bytes() >= min_bytes_for_own_copy;
}

}  // namespace

std::vector<Group> group_pieces(std::span<const Piece> pieces, std::uint64_t scratch_size) {
  std::vector<Group> groups;
  while (!pieces.empty()) {
    std::size_t count = 1;
    while (!is_large_copy(pieces[0]) && count < pieces.size() && !is_large_copy(pieces[count]) &&
           pieces[count].end() - pieces[0].begin() <= scratch_size) {
      ++count;
    }
    const auto group = pieces.first(count);
    groups.push_back(
        {group, count > max_small_copies || !std::ranges::all_of(group, &Piece::is_copy)});
    pieces = pieces.subspan(count);
  }
  return groups;
}

void queue_copy(std::span<const std::byte> from, std::byte* to, cudaStream_t stream) {
  check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, stream),
             "copy to or from the GPU");
}

void queue_copies(Direction direction, const BufferView& view, std::span<const Piece> pieces,
                  cudaStream_t stream) {
  for (const Piece& piece : pieces) {
    const auto bytes = view.between(piece.begin(), piece.end());
    direction == Direction::read
        ? queue_copy(bytes, piece.first_target(), stream)
        : queue_copy({piece.first_target(), bytes.size()}, bytes.data(), stream);
  }
}

void queue_kernels(Direction direction, const BufferView& view, std::span<const Piece> pieces,
                   cudaStream_t stream) {
  void* stored = view.bytes.data();
  if (!view.on_device) {
    check_cuda(cudaHostGetDevicePointer(&stored, view.bytes.data(), 0), "reach pinned memory");
  }
  check_cuda(
      launch_transforms(direction, static_cast<std::byte*>(stored), view.offset, pieces, stream),
      "launch a kernel");
}

}  // namespace headrace::device::cuda
