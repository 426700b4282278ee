#pragma once

#include "runtime.hpp"

namespace headrace {

/// The real stores and devices. This is the one place that names them.
Backends node_backends(const Settings& settings);

}  // namespace headrace
