#pragma once

#include <memory>

#include "device/device.hpp"
#include "device/record_gather.hpp"

namespace headrace::device::host {

/// Gathers one batch in host memory. A large batch uses several threads.
void gather_on_host(const Gather& gather);

/// The Device for host memory. It copies on the calling thread, and returns no fences.
std::unique_ptr<Device> open_host_device();

}  // namespace headrace::device::host
