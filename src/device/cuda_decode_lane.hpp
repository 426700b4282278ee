#pragma once

#include <memory>

#include "cuda_fence.hpp"
#include "decode_batch.hpp"

namespace headrace {

/// Its batches come in on `copies`, and are decoded on a stream of its own. Throws a Refusal where
/// there is no nvCOMP.
std::unique_ptr<DecodeLane> open_nvcomp_lane(int ordinal, CudaFences& fences, cudaStream_t copies);

}  // namespace headrace
