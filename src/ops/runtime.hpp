#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "headrace/engine.hpp"
#include "object_space.hpp"
#include "per_process.hpp"
#include "pipeline.hpp"
#include "settings.hpp"
#include "slab_pool.hpp"
#include "url.hpp"

namespace headrace {

/// How an engine meets its node. Tests put doubles here.
struct Backends {
  std::function<std::unique_ptr<Store>(const std::filesystem::path&, Opening)> open_store;
  std::function<std::unique_ptr<Device>(DeviceId)> open_device;
  std::function<CpuAllowance()> cores;
  std::shared_ptr<ObjectSpace> objects;
};

/// What an Engine holds: a pipeline for each device that it has served. Thread-safe.
class Runtime {
 public:
  Runtime(Settings settings, Backends backends)
      : settings_(std::move(settings)), backends_(std::move(backends)) {}

  static Runtime& of(const Engine& engine) { return *engine.runtime_; }
  static Engine make_engine(Settings settings, Backends backends) {
    return Engine(std::make_shared<Runtime>(std::move(settings), std::move(backends)));
  }

  const Settings& settings() const { return settings_; }
  std::unique_ptr<Store> open(const std::filesystem::path& path,
                              Opening opening = Opening::snapshot) const {
    return is_url(path) ? objects().open(path, opening) : backends_.open_store(path, opening);
  }
  ObjectSpace& objects() const { return *backends_.objects; }
  Pipeline& pipeline(DeviceId device);
  /// The bytes that all readers together have read ahead to the device.
  std::atomic<std::uint64_t>& read_ahead_bytes(DeviceId device);
  /// The memory for snapshots on that device. The host's serves every GPU too.
  SlabPool& slabs(DeviceId device);

 private:
  struct Pipelines {
    std::mutex mutex;
    std::map<int, std::unique_ptr<Pipeline>> by_ordinal;
    std::map<int, std::atomic<std::uint64_t>> read_ahead_bytes;
    std::map<int, SlabPool> slabs;
  };

  const Settings settings_;
  const Backends backends_;
  PerProcess<Pipelines> pipelines_;
};

inline Engine engine_or_shared(const std::optional<Engine>& engine) {
  return engine ? *engine : Engine::shared();
}

}  // namespace headrace
