#pragma once

#include <string_view>

namespace headrace {

/// The library's version, as "major.minor.patch".
std::string_view version();

/// Whether this build can use NVIDIA GPUs.
bool built_with_cuda();

/// The GPUs that this process can use: 0 with no driver, and in a build without CUDA.
int gpu_count();

}  // namespace headrace
