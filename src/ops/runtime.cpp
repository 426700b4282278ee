#include "runtime.hpp"

namespace headrace {

Pipeline& Runtime::pipeline(DeviceId device) {
  Pipelines& pipelines = pipelines_.get();
  const std::lock_guard lock(pipelines.mutex);
  auto& pipeline = pipelines.by_ordinal[device.ordinal()];
  if (!pipeline) {
    auto opened = backends_.open_device(device);
    const DeviceTraits& traits = opened->traits();
    Sizing sizing = size_pipeline(settings_, backends_.cores(), traits.numa, traits.batching);
    pipeline =
        std::make_unique<Pipeline>(std::move(opened), std::move(sizing), Meter(settings_, device));
  }
  return *pipeline;
}

std::atomic<std::uint64_t>& Runtime::read_ahead_bytes(DeviceId device) {
  Pipelines& pipelines = pipelines_.get();
  const std::lock_guard lock(pipelines.mutex);
  return pipelines.read_ahead_bytes[device.ordinal()];
}

SlabPool& Runtime::slabs(DeviceId device) {
  Pipelines& pipelines = pipelines_.get();
  const std::lock_guard lock(pipelines.mutex);
  if (const auto found = pipelines.slabs.find(device.ordinal()); found != pipelines.slabs.end()) {
    return found->second;
  }
  std::uint64_t budget =
      device.is_host() ? settings_.snapshot_host_budget : settings_.snapshot_gpu_budget;
  if (budget == Settings::share_of_memory) budget = available_host_memory() / 4 / ranks_on_node();
  const auto place = device.is_host() ? SlabPool::Place::host : SlabPool::Place::device;
  return pipelines.slabs.try_emplace(device.ordinal(), place, budget).first->second;
}

}  // namespace headrace
