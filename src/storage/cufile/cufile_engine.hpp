#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>

#include "storage/cufile/session.hpp"
#include "storage/store.hpp"
#include "util/fork.hpp"
#include "util/threads.hpp"

namespace headrace::storage::cufile {

/// What an engine's cuFile stores share: threads, registered memory and the results of trials.
/// A *trial* is a test transfer that shows whether cuFile really uses DMA. Thread-safe.
class CuFileEngine {
 public:
  /// Device memory that is registered with cuFile. It is deregistered with its last reference.
  using Registered = std::shared_ptr<const std::span<std::byte>>;

  explicit CuFileEngine(const node::Settings& settings, std::filesystem::path root = "/");

  Session& session() { return session_; }
  /// Runs a blocking cuFile call on a thread of the engine's.
  void run(std::function<void()> call);

  /// Null where cuFile refuses. The device must outlive the result.
  Registered register_memory(device::Device& device, std::span<std::byte> memory);
  /// The registration that holds all of this memory, or null.
  Registered find(std::span<const std::byte> memory);

  /// A trial is identified by its mount, its direction and its GPU.
  using Trial = std::tuple<std::uint64_t, Direction, int>;
  bool has_passed(const Trial& trial);
  void set_passed(const Trial& trial, bool passed);
  /// Scratch memory for trials. It is kept, since freeing waits for the GPU.
  std::span<std::byte> trial_memory(device::Device& device);

 private:
  Session session_;
  const unsigned depth_;
  const std::uint64_t trial_size_;
  std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<const std::span<std::byte>>> registered_;
  std::set<Trial> passed_;
  std::map<int, Region> trial_memory_;
  PerProcess<std::optional<BlockingPool>> pool_;
};

}  // namespace headrace::storage::cufile
