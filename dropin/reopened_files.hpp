#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "handles.hpp"
#include "headrace/file.hpp"

namespace headrace::dropin {

/// The path in /proc by which the file behind a descriptor can be opened again.
std::string path_of(int fd);

/// The engine's own opening of a file that the program has registered. The engine needs descriptors
/// both with O_DIRECT and without, so it cannot use the program's.
///
/// Closing any descriptor of a file drops all of the process's fcntl locks on that file. So handles
/// of one file share an opening, and an opening outlives its last handle while the file is locked.
class ReopenedFile {
 public:
  using Key = std::tuple<dev_t, ino_t, OpenMode>;

  /// Throws a Failure if the file cannot be opened again.
  ReopenedFile(int fd, OpenMode mode);
  ReopenedFile(const ReopenedFile&) = delete;
  ReopenedFile& operator=(const ReopenedFile&) = delete;
  /// Closes every opening that has neither a handle nor a lock.
  ~ReopenedFile();

  const File* operator->() const { return file_; }

 private:
  const int fd_;
  Key key_;
  const File* file_ = nullptr;
};

/// The process's table of those openings.
struct ReopenedFiles {
  struct Opening {
    File file;
    std::size_t handles = 0;
  };

  std::mutex mutex;
  std::map<ReopenedFile::Key, Opening> all;
  /// Those that stay open only for a lock, each with a descriptor for querying the lock.
  std::map<ReopenedFile::Key, Descriptor> locked;
};

}  // namespace headrace::dropin
