#pragma once

#include <string_view>

#include "fail.hpp"
#include "headrace/load.hpp"

namespace headrace {

/// Throws if a job names a stream for memory on several GPUs. The keys are devices' ordinals.
void check_one_stream(const auto& by_device, Stream stream, std::string_view what) {
  const std::size_t gpus = by_device.size() - by_device.count(DeviceId().ordinal());
  if (gpus > 1 && stream != nullptr) {
    fail(ErrorKind::argument, "a stream belongs to one GPU, but the {} are on {}", what, gpus);
  }
}

}  // namespace headrace
