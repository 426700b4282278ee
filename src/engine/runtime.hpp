#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "device/slab_pool.hpp"
#include "engine/pipeline.hpp"
#include "headrace/engine.hpp"
#include "node/settings.hpp"
#include "storage/backend.hpp"
#include "storage/location.hpp"
#include "util/fork.hpp"

namespace headrace::engine {

/// An engine's access to storage, devices and cores. Tests substitute doubles.
struct Platform {
  std::shared_ptr<storage::Backend> storage;
  std::function<std::unique_ptr<device::Device>(DeviceId)> open_device;
  std::function<node::CpuAllowance()> cores;
};

}  // namespace headrace::engine

namespace headrace {

/// The state behind an Engine: its settings, its storage, and a pipeline for each device that it
/// has served. Thread-safe. A forked child starts new pipelines.
class Runtime {
 public:
  Runtime(node::Settings settings, engine::Platform platform)
      : settings_(std::move(settings)), platform_(std::move(platform)) {}

  static Runtime& of(const Engine& engine) { return *engine.runtime_; }
  static Engine make_engine(node::Settings settings, engine::Platform platform) {
    return Engine(std::make_shared<Runtime>(std::move(settings), std::move(platform)));
  }

  const node::Settings& settings() const { return settings_; }
  /// The Backend that passes each call to the one for the location's scheme.
  storage::Backend& storage() const { return *platform_.storage; }
  std::unique_ptr<storage::Store> open(
      const storage::Location& file, storage::Opening opening = storage::Opening::immutable) const {
    return storage().open(file, opening);
  }
  /// Starts the device's pipeline on first use.
  engine::Pipeline& pipeline(DeviceId device);
  /// The bytes that all readers together hold read ahead on the device.
  std::atomic<std::uint64_t>& read_ahead_bytes(DeviceId device);
  /// The memory for saves' snapshots on that device. The host's pool serves every GPU too.
  device::SlabPool& slabs(DeviceId device);

 private:
  struct DeviceStates {
    std::mutex mutex;
    std::map<int, std::unique_ptr<engine::Pipeline>> pipelines;
    std::map<int, std::atomic<std::uint64_t>> read_ahead_bytes;
    std::map<int, device::SlabPool> slabs;
  };

  const node::Settings settings_;
  const engine::Platform platform_;
  PerProcess<DeviceStates> devices_;
};

}  // namespace headrace

namespace headrace::engine {

inline Engine engine_or_shared(const std::optional<Engine>& engine) {
  return engine ? *engine : Engine::shared();
}

}  // namespace headrace::engine
