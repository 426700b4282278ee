#pragma once

#include <memory>

#include "device.hpp"

namespace headrace {

/// Host memory as a destination. It delivers at once, on the calling thread.
std::unique_ptr<Device> open_host_device();

}  // namespace headrace
