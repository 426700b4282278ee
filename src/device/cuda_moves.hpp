// Queueing pieces on a stream, as copies or as kernels. The GPU must be current.
#pragma once

#include <span>
#include <vector>

#include "cuda_context.hpp"
#include "device.hpp"
#include "direction.hpp"

namespace headrace {

/// Pieces that travel together: by a kernel, or else each by its own copy.
struct Group {
  std::span<const Piece> pieces;
  bool by_kernel;
};

/// No group that goes by a kernel spans more than `scratch_size`.
std::vector<Group> group_pieces(std::span<const Piece> pieces, std::uint64_t scratch_size);

void queue_copy(std::span<const std::byte> from, std::byte* to, cudaStream_t stream);
void queue_copies(Direction direction, const Landing& landing, std::span<const Piece> pieces,
                  cudaStream_t stream);
/// The landing must be on the GPU, or pinned.
void queue_kernels(Direction direction, const Landing& landing, std::span<const Piece> pieces,
                   cudaStream_t stream);

}  // namespace headrace
