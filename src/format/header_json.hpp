#pragma once

#include <string_view>

#include "safetensors.hpp"

namespace headrace {

/// The entries of a header as written. Their syntax and types are checked; their sizes are not.
Header read_header_json(std::string_view json, std::string_view file, const Poll& poll);

}  // namespace headrace
