#pragma once

#include <string>

#include "rules.hpp"

namespace headrace::checkup {

/// The storage, the tree, the GPUs by the drives, and every check, for a terminal.
std::string draw(const Case& at);

}  // namespace headrace::checkup
