#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

#include "piece.hpp"

namespace headrace {

/// Queues kernels that move the pieces to their targets. `source` is GPU memory that holds the
/// file from `source_offset` on. Neither side need be aligned.
cudaError_t launch_transforms(const std::byte* source, std::uint64_t source_offset,
                              std::span<const Piece> pieces, cudaStream_t stream);

}  // namespace headrace
