#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "blocking_pool.hpp"
#include "per_process.hpp"
#include "session.hpp"
#include "store.hpp"

namespace headrace {

/// What an engine's cuFile stores share. Thread-safe.
class CuFileEngine {
 public:
  /// Device memory that cuFile knows. It is deregistered when its last holder lets go.
  using Registered = std::shared_ptr<const std::span<std::byte>>;

  explicit CuFileEngine(const Settings& settings, std::filesystem::path root = "/");

  cufile::Session& session() { return session_; }
  /// For cuFile's calls, which sleep.
  void run(std::function<void()> call);

  /// Null where cuFile refuses. The device must outlive the result.
  Registered register_memory(Device& device, std::span<std::byte> memory);
  /// The registration that holds all of this memory, or null.
  Registered find(std::span<const std::byte> memory);

  /// A trial is of a mount, a direction and a GPU.
  using Trial = std::tuple<std::uint64_t, Direction, int>;
  bool has_passed(const Trial& trial);
  void set_passed(const Trial& trial, bool passed);
  /// Memory for trials, whose content means nothing. It is kept, since freeing waits for the GPU.
  std::span<std::byte> trial_memory(Device& device);

 private:
  cufile::Session session_;
  const unsigned depth_;
  const std::uint64_t trial_size_;
  std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<const std::span<std::byte>>> registered_;
  std::set<Trial> passed_;
  std::map<int, Region> trial_memory_;
  PerProcess<std::optional<BlockingPool>> pool_;
};

}  // namespace headrace
