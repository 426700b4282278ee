#include "engine/runtime.hpp"

#include "device/gpu.hpp"
#include "device/host/host_device.hpp"
#include "headrace/version.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace {
namespace {

engine::Platform real_platform(const node::Settings& settings) {
  return {
      storage::make_storage(settings),
      [slot = device::slot_size(settings)](DeviceId device) {
        return device.is_host() ? device::host::open_host_device()
                                : device::open_gpu(device.ordinal(), slot);
      },
      [] { return node::cpu_allowance(); },
  };
}

}  // namespace

engine::Pipeline& Runtime::pipeline(DeviceId device) {
  DeviceStates& devices = devices_.get();
  const std::lock_guard lock(devices.mutex);
  auto& pipeline = devices.pipelines[device.ordinal()];
  if (!pipeline) {
    auto opened = platform_.open_device(device);
    const device::DeviceTraits& traits = opened->traits();
    engine::Sizing sizing =
        engine::size_pipeline(settings_, platform_.cores(), traits.numa, traits.batching);
    pipeline = std::make_unique<engine::Pipeline>(std::move(opened), std::move(sizing),
                                                  engine::ChunkTimer(settings_, device));
  }
  return *pipeline;
}

std::atomic<std::uint64_t>& Runtime::read_ahead_bytes(DeviceId device) {
  DeviceStates& devices = devices_.get();
  const std::lock_guard lock(devices.mutex);
  return devices.read_ahead_bytes[device.ordinal()];
}

device::SlabPool& Runtime::slabs(DeviceId device) {
  DeviceStates& devices = devices_.get();
  const std::lock_guard lock(devices.mutex);
  if (const auto found = devices.slabs.find(device.ordinal()); found != devices.slabs.end()) {
    return found->second;
  }
  std::uint64_t budget =
      device.is_host() ? settings_.snapshot_host_budget : settings_.snapshot_gpu_budget;
  if (budget == node::Settings::share_of_memory)
    budget = node::available_host_memory() / 4 / node::ranks_on_node();
  const auto place =
      device.is_host() ? device::SlabPool::Place::host : device::SlabPool::Place::device;
  return devices.slabs.try_emplace(device.ordinal(), place, budget).first->second;
}

Engine::Engine(const Options& options) {
  const node::Settings settings = node::resolve_settings(options);
  runtime_ = std::make_shared<Runtime>(settings, real_platform(settings));
}

Engine Engine::shared() {
  return made_once([] { return Engine(); });
}

std::string_view version() { return HEADRACE_VERSION; }

DeviceId DeviceId::current_gpu() { return cuda(device::current_gpu_ordinal()); }

DeviceId DeviceId::of(const void* address) { return device::device_of_address(address); }

DeviceId DeviceId::parse(std::string_view name) {
  constexpr std::string_view prefix = "cuda:";
  if (name == "cpu") return {};
  if (name == "cuda") return current_gpu();
  if (name.starts_with(prefix)) {
    if (const auto ordinal = parse_number<int>(name.substr(prefix.size()))) return cuda(*ordinal);
  }
  fail(ErrorKind::argument, "unknown device {}; use cpu, cuda or cuda:N", quote(name));
}

}  // namespace headrace
