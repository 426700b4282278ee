#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "direction.hpp"
#include "headrace/file.hpp"
#include "reopened_files.hpp"

namespace headrace::dropin {

/// One read or write, with its memory checked.
struct Call {
  Direction direction = Direction::read;
  void* base = nullptr;  ///< As the program gave it.
  Region memory;
  off_t offset = 0;
};

/// A descriptor that a program has registered. Thread-safe.
class FileHandle {
 public:
  /// Throws if cuFile would refuse it.
  explicit FileHandle(int fd);
  FileHandle(const FileHandle&) = delete;
  FileHandle& operator=(const FileHandle&) = delete;
  ~FileHandle();

  int fd() const { return fd_; }
  /// NVIDIA's handle, if calls like this one are to go there; or null.
  void* handed_over(Direction direction, DeviceId device) const;
  /// Gives the count, or throws.
  ssize_t move(const Call& call) const;
  /// The same, never by NVIDIA's library. `device` is where the bytes are bound for or come from.
  ssize_t move_by_engine(const Call& call, DeviceId device) const;

 private:
  void hand_over();
  /// Gives the count, or a negated errno or Code.
  ssize_t move_by_nvidia(const Call& call) const;
  std::optional<Route> route_for(const Call& call) const;

  const int fd_;
  const int flags_;
  const std::uint64_t drive_;
  const ReopenedFile file_;
  bool can_bypass_cache_ = true;
  void* theirs_ = nullptr;
};

}  // namespace headrace::dropin
