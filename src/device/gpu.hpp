// NVIDIA GPUs. A build without CUDA has the same functions, and no GPU.
#pragma once

#include <cstdint>
#include <memory>

#include "device/device.hpp"

namespace headrace::device {

/// The calling thread's GPU. Throws, with the cause, where there is none.
int current_gpu_ordinal();

/// The GPU's address as sysfs writes it, such as "0000:53:00.0". Throws, with the cause, if there
/// is no such GPU.
std::string pci_address_of_gpu(int ordinal);

/// The device that holds an address: the host, unless the driver is running and knows it as GPU
/// memory.
DeviceId device_of_address(const void* address);

/// Runs the call with the device current, where that is a GPU.
void with_device(DeviceId device, const std::function<void()>& call);

/// Device::is_idle and Device::after. A null stream is the current GPU's default stream.
bool stream_is_idle(void* stream);
void after_stream(void* stream, std::function<void()> ready);

/// No piece that needs a kernel may span more than `slot_size` bytes of its source.
std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size);

}  // namespace headrace::device
