#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "headrace/file.hpp"
#include "util/handles.hpp"

namespace headrace::dropin {

/// The path in /proc by which the file behind a descriptor can be opened again.
std::string path_of(int fd);

/// The engine's own File for a descriptor that the program has registered. The engine needs
/// descriptors both with and without O_DIRECT, so it cannot use the program's.
///
/// Closing any descriptor of a file drops all of the process's fcntl locks on that file. So all
/// handles of one file share one File, which stays open after the last handle while the file is
/// locked.
class ReopenedFile {
 public:
  using Key = std::tuple<dev_t, ino_t, OpenMode>;

  /// Throws a Failure if the file cannot be opened again.
  ReopenedFile(int fd, OpenMode mode);
  ReopenedFile(const ReopenedFile&) = delete;
  ReopenedFile& operator=(const ReopenedFile&) = delete;
  /// Closes every File in the process's table that has neither a handle nor a lock.
  ~ReopenedFile();

  const File* operator->() const { return file_; }

 private:
  const int fd_;
  Key key_;
  const File* file_ = nullptr;
};

/// The process's table of the Files that ReopenedFile shares.
struct ReopenedFiles {
  struct Entry {
    File file;
    std::size_t handles = 0;
  };

  std::mutex mutex;
  std::map<ReopenedFile::Key, Entry> all;
  /// The Files that stay open only because of a lock, each with a descriptor to query the lock.
  std::map<ReopenedFile::Key, Descriptor> locked;
};

}  // namespace headrace::dropin
