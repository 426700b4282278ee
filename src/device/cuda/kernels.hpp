#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "device/piece.hpp"
#include "device/transform.hpp"
#include "util/extent.hpp"

namespace headrace::device::cuda {

/// Queues kernels that move the pieces to their targets, or for a write from there. `stored` is
/// memory in the GPU's reach that holds the file from `offset` on. Neither side need be aligned.
cudaError_t launch_transforms(Direction direction, std::byte* stored, std::uint64_t offset,
                              std::span<const Piece> pieces, cudaStream_t stream);

}  // namespace headrace::device::cuda
