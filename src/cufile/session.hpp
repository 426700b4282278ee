#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "config.hpp"
#include "library.hpp"
#include "refusal.hpp"
#include "settings.hpp"

namespace headrace::cufile {

/// What one engine knows of where cuFile does DMA. A mount is named by its files' st_dev.
/// Thread-safe.
class Session {
 public:
  explicit Session(Settings settings, std::filesystem::path root = "/")
      : settings_(std::move(settings)), root_(std::move(root)) {}

  bool is_forced() const { return settings_.force_cufile; }
  /// Why no mount can have DMA. It opens no driver.
  const SharedReason& node_refusal();
  /// The same for one mount, with what has been seen of it since.
  SharedReason refusal(std::uint64_t drive, Direction direction);
  /// From now on, that is the mount's refusal.
  void condemn(std::uint64_t drive, Direction direction, const Reason& reason);

  /// Only where there is no node_refusal.
  Library& library() { return *library_; }
  void open_driver() { library_->open_driver(*config_); }
  /// Gives cuFile's handle for a descriptor, or throws a Refusal. That condemns the mount, unless
  /// the fault is the descriptor's own.
  void* register_file(int fd, std::uint64_t drive, const std::string& name);

 private:
  std::optional<Reason> examine_node();

  const Settings settings_;
  const std::filesystem::path root_;
  std::once_flag examined_;
  SharedReason node_refusal_;
  std::optional<Config> config_;
  Library* library_ = nullptr;

  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, Direction>, SharedReason> mounts_;
};

}  // namespace headrace::cufile
