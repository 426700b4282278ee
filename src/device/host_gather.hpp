#pragma once

#include "record_gather.hpp"

namespace headrace {

/// A large one takes several threads.
void gather_on_host(const Gather& gather);

}  // namespace headrace
