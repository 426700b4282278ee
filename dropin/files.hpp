#pragma once

#include <map>
#include <memory>
#include <set>
#include <shared_mutex>

#include "file_handle.hpp"

namespace headrace::dropin {

/// The registered files. A call under way keeps its file. Thread-safe.
class Files {
 public:
  void* add(int fd);
  void remove(void* handle);
  /// Throws for one that is not registered.
  std::shared_ptr<const FileHandle> find(void* handle);

 private:
  std::shared_mutex mutex_;
  std::map<void*, std::shared_ptr<const FileHandle>> by_handle_;
  std::set<int> descriptors_;
};

}  // namespace headrace::dropin
