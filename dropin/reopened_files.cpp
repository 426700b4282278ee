#include "reopened_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "calls.hpp"
#include "process.hpp"
#include "util/error.hpp"

namespace headrace::dropin {
namespace {

File reopen(int fd, OpenMode mode) {
  try {
    return File(path_of(fd), mode, process().engine);
  } catch (const Error& error) {
    throw Failure(error.cause() == ErrorCause::denied ? permission_denied : new_descriptor_failed);
  }
}

// Whether any process has an fcntl lock on the file. The query returns only one lock, so it cannot
// tell whether this process holds one too.
bool has_any_lock(int fd) {
  struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  return ::fcntl(fd, F_OFD_GETLK, &whole) == 0 && whole.l_type != F_UNLCK;
}

}  // namespace

std::string path_of(int fd) { return fmt::format("/proc/self/fd/{}", fd); }

ReopenedFile::ReopenedFile(int fd, OpenMode mode) : fd_(fd) {
  struct stat status{};
  expect(::fstat(fd, &status) == 0);
  key_ = {status.st_dev, status.st_ino, mode};
  ReopenedFiles& files = process().reopened;
  const std::lock_guard lock(files.mutex);
  auto found = files.all.find(key_);
  if (found == files.all.end())
    found = files.all.emplace(key_, ReopenedFiles::Entry{reopen(fd, mode)}).first;
  ++found->second.handles;
  file_ = &found->second.file;
}

ReopenedFile::~ReopenedFile() {
  ReopenedFiles& files = process().reopened;
  const std::lock_guard lock(files.mutex);
  if (--files.all.at(key_).handles == 0 && !files.locked.contains(key_)) {
    // A duplicate of `fd_` would keep the program's flock alive after the program has closed it.
    const int query = has_any_lock(fd_) ? ::open(path_of(fd_).c_str(), O_RDONLY | O_CLOEXEC) : -1;
    files.locked.emplace(key_, Descriptor(query));
  }
  std::erase_if(files.locked, [&](const auto& each) {
    const auto& [key, query] = each;
    if (files.all.at(key).handles > 0 || (query && has_any_lock(query.get()))) return false;
    files.all.erase(key);
    return true;
  });
}

}  // namespace headrace::dropin
