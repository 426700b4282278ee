#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

namespace headrace {

/// The files that may be one of NVIDIA's libraries, best first: one that is loaded, then those on
/// the library path, among Python's packages, in a CUDA toolkit, and in the system's folders.
///
/// `names` are its versions, such as "libcufile.so.0". `package_folders` are within the Python
/// package "nvidia".
std::vector<std::filesystem::path> library_candidates(
    std::span<const std::string_view> names, std::span<const std::string_view> package_folders);

}  // namespace headrace
