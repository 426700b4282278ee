// The buffers and files that a program has registered through cuFile's interface.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <shared_mutex>

#include "file_handle.hpp"
#include "headrace/tensor.hpp"

namespace headrace::dropin {

/// The registered buffers. The engine needs no registration, but cuFile checks the bounds of calls
/// against it, and NVIDIA's library is faster with it. Thread-safe.
class BufferRegistry {
 public:
  void add(const void* base, std::size_t size);
  void remove(const void* base);
  /// Registers a buffer with NVIDIA's library too. Call it before passing a call to that library.
  void share(const void* base);

  /// False if `base` is registered and the range runs past its end. Does not call CUDA.
  bool is_in_bounds(const void* base, std::size_t size, off_t buffer_offset);
  /// The memory range of a call. Throws a Failure if it is out of bounds.
  Region region(void* base, std::size_t size, off_t buffer_offset);

 private:
  struct Entry {
    std::size_t size = 0;
    bool is_shared = false;
  };

  std::shared_mutex mutex_;
  std::map<const void*, Entry> entries_;
};

/// The registered files. A running call keeps its file alive after deregistration. Thread-safe.
class FileRegistry {
 public:
  void* add(int fd);
  void remove(void* handle);
  /// Throws a Failure if `handle` is not registered.
  std::shared_ptr<const FileHandle> find(void* handle);

 private:
  std::shared_mutex mutex_;
  std::map<void*, std::shared_ptr<const FileHandle>> by_handle_;
  std::set<int> descriptors_;
};

}  // namespace headrace::dropin
