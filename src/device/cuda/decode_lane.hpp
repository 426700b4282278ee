#pragma once

#include <memory>

#include "device/cuda/fence.hpp"
#include "device/decode_batch.hpp"

namespace headrace::device::cuda {

/// Opens a lane with its own stream. Throws RouteUnavailable if nvCOMP is missing.
std::unique_ptr<DecodeLane> open_nvcomp_lane(int ordinal, CudaFences& fences);

}  // namespace headrace::device::cuda
