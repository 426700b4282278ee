#pragma once

#include <memory>

#include "cuda_fence.hpp"
#include "decode_batch.hpp"

namespace headrace {

/// It has a stream of its own. Throws a Refusal where there is no nvCOMP.
std::unique_ptr<DecodeLane> open_nvcomp_lane(int ordinal, CudaFences& fences);

}  // namespace headrace
