#include "runtime.hpp"

namespace headrace {

Pipeline& Runtime::pipeline(DeviceId device) {
  Pipelines& pipelines = pipelines_.get();
  const std::lock_guard lock(pipelines.mutex);
  auto& pipeline = pipelines.by_ordinal[device.ordinal()];
  if (!pipeline) {
    auto opened = backends_.open_device(device);
    Sizing sizing = size_pipeline(settings_, backends_.cores(), opened->traits().numa);
    pipeline = std::make_unique<Pipeline>(std::move(opened), std::move(sizing));
  }
  return *pipeline;
}

std::atomic<std::uint64_t>& Runtime::read_ahead_bytes(DeviceId device) {
  Pipelines& pipelines = pipelines_.get();
  const std::lock_guard lock(pipelines.mutex);
  return pipelines.read_ahead_bytes[device.ordinal()];
}

}  // namespace headrace
