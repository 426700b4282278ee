// Queueing pieces on a stream, as copies or as kernels. The GPU must be current.
#pragma once

#include <span>
#include <vector>

#include "device/cuda/context.hpp"
#include "device/device.hpp"
#include "util/extent.hpp"

namespace headrace::device::cuda {

/// Consecutive pieces that move in the same way: all by one kernel, or each by its own copy.
struct Group {
  std::span<const Piece> pieces;
  bool by_kernel;
};

/// No group that goes by a kernel spans more than `scratch_size`.
std::vector<Group> group_pieces(std::span<const Piece> pieces, std::uint64_t scratch_size);

void queue_copy(std::span<const std::byte> from, std::byte* to, cudaStream_t stream);
void queue_copies(Direction direction, const BufferView& view, std::span<const Piece> pieces,
                  cudaStream_t stream);
/// The view must be in GPU memory, or pinned.
void queue_kernels(Direction direction, const BufferView& view, std::span<const Piece> pieces,
                   cudaStream_t stream);

}  // namespace headrace::device::cuda
