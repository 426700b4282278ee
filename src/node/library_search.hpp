// Finds and loads NVIDIA's optional libraries at run time.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::node {

/// The files that may be one of NVIDIA's libraries, best first: one that is loaded, then those on
/// the library path, among Python's packages, in a CUDA toolkit, and in the system's folders.
///
/// `names` are its versions, such as "libcufile.so.0". `package_folders` are within the Python
/// package "nvidia".
std::vector<std::filesystem::path> library_candidates(
    std::span<const std::string_view> names, std::span<const std::string_view> package_folders);

/// Opens the candidates in turn, and never closes them, until `bind` accepts one. If it accepts
/// none, returns the causes, each in parentheses after a space.
std::optional<std::string> bind_library(std::span<const std::filesystem::path> candidates,
                                        const std::function<bool(void* library)>& bind);

/// Looks up a function by name. Returns whether the library has it.
template <class Function>
bool find_function(void* library, const std::string& name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name.c_str()));
  return function != nullptr;
}

}  // namespace headrace::node
