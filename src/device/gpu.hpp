// NVIDIA GPUs. A build without CUDA has the same functions, and no GPU.
#pragma once

#include <cstdint>
#include <memory>

#include "device.hpp"

namespace headrace {

/// The calling thread's GPU. Throws, with the cause, where there is none.
int current_gpu_ordinal();

/// As in sysfs, such as "0000:53:00.0". Throws, with the cause, where there is no such GPU.
std::string pci_address_of_gpu(int ordinal);

/// The host, unless the driver is running and knows it as a GPU's memory.
DeviceId device_of_address(const void* address);

/// Runs the call with the device current, where that is a GPU.
void with_device(DeviceId device, const std::function<void()>& call);

/// Device's calls of these names, for a stream of the current GPU or for any stream but null.
bool stream_is_idle(void* stream);
void after_stream(void* stream, std::function<void()> ready);

/// No piece that needs a kernel may span more than `slot_size` bytes of its source.
std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size);

}  // namespace headrace
