// A registered file, whose reads and writes go to NVIDIA's library or to the engine.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "headrace/file.hpp"
#include "reopened_files.hpp"
#include "util/extent.hpp"

namespace headrace::dropin {

/// One read or write whose memory range has been checked.
struct Call {
  Direction direction = Direction::read;
  void* base = nullptr;  ///< The buffer's base pointer, as the program passed it.
  Region memory;
  off_t offset = 0;
};

/// A descriptor that a program has registered. Thread-safe.
class FileHandle {
 public:
  /// Throws a Failure if cuFile would refuse the descriptor.
  explicit FileHandle(int fd);
  FileHandle(const FileHandle&) = delete;
  FileHandle& operator=(const FileHandle&) = delete;
  ~FileHandle();

  int fd() const { return fd_; }
  /// NVIDIA's handle for the file if that library should serve such a call, or else null.
  void* nvidia_handle_for(Direction direction, DeviceId device) const;
  /// Runs a call and returns the number of bytes transferred. Throws on failure.
  ssize_t transfer(const Call& call) const;
  /// Like `transfer`, but never uses NVIDIA's library. `device` is the device of the program's
  /// buffer, which differs from that of `call.memory` when a BounceBuffer is in between.
  ssize_t transfer_by_engine(const Call& call, DeviceId device) const;

 private:
  void register_with_nvidia();
  /// Returns the number of bytes transferred, or a negated errno or Code.
  ssize_t transfer_by_nvidia(const Call& call) const;
  std::optional<Route> route_for(const Call& call) const;

  const int fd_;
  const int flags_;
  const std::uint64_t drive_;
  const ReopenedFile file_;
  bool can_bypass_cache_ = true;
  void* nvidia_handle_ = nullptr;
};

}  // namespace headrace::dropin
