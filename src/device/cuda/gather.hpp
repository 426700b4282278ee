#pragma once

#include <cuda_runtime_api.h>

#include "device/record_gather.hpp"

namespace headrace::device::cuda {

/// Queues the kernels that gather one batch. The spans are host memory, and are copied into the
/// launch.
cudaError_t launch_gather(const Gather& gather, cudaStream_t stream);

}  // namespace headrace::device::cuda
