// Listing the files that `cp`, `pack` and `unpack` read.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime.hpp"

namespace headrace {

/// Throws unless a name that a server chose stays within a folder.
void check_confined(const std::string& name, const std::filesystem::path& source);

enum class HiddenFolders : std::uint8_t { taken, left_out };

/// The sorted names of all files below `folder`, without `destination` if that lies below it.
/// Throws if there is no file, or if an unfinished copy has written to the folder.
std::vector<std::string> names_to_copy(const std::filesystem::path& folder,
                                       const std::filesystem::path& destination,
                                       HiddenFolders hidden, const Runtime& runtime);

}  // namespace headrace
