#pragma once

#include <span>
#include <string>

namespace headrace {

/// For an error message: says how the prefixes differ, if names of the source and of the targets
/// agree but for a prefix such as "model." or "module.". Otherwise the result is empty.
std::string prefix_hint(std::span<const std::string> stored, std::span<const std::string> targets);

}  // namespace headrace
