// NVIDIA GPUs. A build without CUDA has the same functions, and no GPU.
#pragma once

#include <cstdint>
#include <memory>

#include "device.hpp"

namespace headrace {

/// The calling thread's GPU. Throws, with the cause, where there is none.
int current_gpu_ordinal();

/// No piece that needs a kernel may span more than `slot_size` bytes of its source.
std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size);

}  // namespace headrace
