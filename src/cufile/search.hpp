#pragma once

#include <filesystem>
#include <vector>

namespace headrace::cufile {

/// The files that may be NVIDIA's libcufile, best first: one that is loaded, then those on the
/// library path, beside PyTorch, in a CUDA toolkit, and in the system's folders.
std::vector<std::filesystem::path> library_candidates();

}  // namespace headrace::cufile
