#pragma once

#include <filesystem>

namespace headrace {

/// Replaces a leading "~" or "~user" with that home folder, as a shell does. Any other path, and
/// one whose user does not exist, is returned unchanged.
std::filesystem::path expand_home(const std::filesystem::path& path);

}  // namespace headrace
