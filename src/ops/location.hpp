#pragma once

#include <string>

namespace headrace {

/// Throws unless it can name a local file.
void check_path(const std::string& path);

}  // namespace headrace
