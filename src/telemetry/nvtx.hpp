// Ranges for Nsight Systems, in the domain "Headrace". They cost a test of a pointer where no tool
// is attached, and do nothing in a build without CUDA.
#pragma once

#include <cstdint>

namespace headrace {

/// 0 where no tool is attached. The range may end on another thread.
std::uint64_t start_nvtx_range(const char* name);
void end_nvtx_range(std::uint64_t range);

}  // namespace headrace
