#pragma once

#include <cstddef>
#include <map>
#include <shared_mutex>

#include "headrace/tensor.hpp"

namespace headrace::dropin {

/// The buffers that a program has registered. The engine has no need of that, but cuFile checks
/// calls against it, and NVIDIA's library gains from it. Thread-safe.
class Buffers {
 public:
  void add(const void* base, std::size_t size);
  void remove(const void* base);
  /// Registers a buffer with NVIDIA's library too, before the first call that is handed over.
  void share(const void* base);

  /// False where a call leaves a registered buffer. It does not call CUDA.
  bool holds(const void* base, std::size_t size, off_t skip);
  /// The memory of a call. Throws where it leaves a registered buffer.
  Region region(void* base, std::size_t size, off_t skip);

 private:
  struct Entry {
    std::size_t size = 0;
    bool is_shared = false;
  };

  std::shared_mutex mutex_;
  std::map<const void*, Entry> entries_;
};

}  // namespace headrace::dropin
