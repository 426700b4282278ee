#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "util/extent.hpp"
#include "util/handles.hpp"

namespace headrace::storage::local {

/// Reads a file on tmpfs without pread, whose first read of each page takes a lock that all threads
/// share. The kernel copies from a mapping, so a truncated file raises no SIGBUS. Thread-safe.
class MappedCopier {
 public:
  /// Does not own `fd`. Only the first `size` bytes can be copied.
  MappedCopier(int fd, std::uint64_t size) : fd_(fd), size_(size) {}

  /// If this returns false, `out` is undefined, and the caller reads with pread instead.
  bool copy(std::uint64_t offset, std::span<std::byte> out);
  /// The errno with which the node has refused all copies, or 0.
  int refusal() const { return refusal_; }

 private:
  bool can_copy(Extent extent) const;
  void map();
  /// Records a copy, and returns the extent that is to be unmapped now. Usually that is empty.
  Extent extent_to_release(Extent copied);
  void release(Extent extent) const;

  const int fd_;
  const std::uint64_t size_;
  std::atomic<int> refusal_ = 0;
  std::once_flag mapped_;
  Mapping view_;
  std::mutex mutex_;  // guards unreleased_
  Extent unreleased_;
};

}  // namespace headrace::storage::local
