#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "node/settings.hpp"
#include "storage/cufile/config.hpp"
#include "storage/cufile/library.hpp"
#include "util/reason.hpp"

namespace headrace::storage::cufile {

/// Tracks on which mounts cuFile can do DMA for one engine. `drive` is the st_dev of a mount's
/// files, and `root` is where /proc, /sys and /dev are found. Thread-safe.
class Session {
 public:
  explicit Session(node::Settings settings, std::filesystem::path root = "/")
      : settings_(std::move(settings)), root_(std::move(root)) {}

  bool is_forced() const { return settings_.force_cufile; }
  /// Why no mount can have DMA, or null. This does not open cuFile's driver.
  const SharedReason& node_refusal();
  /// Why one mount cannot have DMA, or null. This includes what transfers have shown so far.
  SharedReason refusal(std::uint64_t drive, Direction direction);
  /// Makes `reason` the mount's refusal from now on.
  void disable_mount(std::uint64_t drive, Direction direction, const Reason& reason);

  /// Precondition: `node_refusal()` is null.
  Library& library() { return *library_; }
  void open_driver() { library_->open_driver(*config_); }
  /// Returns cuFile's handle for a descriptor, or throws RouteUnavailable. That disables the mount,
  /// unless the fault is the descriptor's own.
  void* register_file(int fd, std::uint64_t drive, const std::string& name);

 private:
  std::optional<Reason> examine_node();

  const node::Settings settings_;
  const std::filesystem::path root_;
  std::once_flag examined_;
  SharedReason node_refusal_;
  std::optional<Config> config_;
  Library* library_ = nullptr;

  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, Direction>, SharedReason> mounts_;
};

}  // namespace headrace::storage::cufile
