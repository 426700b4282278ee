#pragma once

#include <cuda_runtime_api.h>

#include "record_gather.hpp"

namespace headrace {

/// The spans are on the host, and go with the launch.
cudaError_t launch_gather(const Gather& gather, cudaStream_t stream);

}  // namespace headrace
