#pragma once

#include <memory>

#include "device.hpp"

namespace headrace {

/// Device::pin for a GPU.
std::unique_ptr<Pin> pin_for_gpu(int ordinal, const Landing& memory);

}  // namespace headrace
