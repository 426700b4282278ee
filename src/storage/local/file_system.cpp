#include "storage/local/file_system.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "util/error.hpp"
#include "util/handles.hpp"
#include "util/mount_trial.hpp"

namespace headrace::storage::local {

namespace fs = std::filesystem;

void sync_folder(const fs::path& folder) {
  const Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // A file system that commits each name at once may not support fsync on a folder.
  if (opened && (::fsync(opened.get()) == 0 || errno == EINVAL || errno == ENOTSUP)) return;
  throw system_failure(folder.string(), "sync the folder", errno);
}

bool make_folders(const fs::path& folder, mode_t mode) {
  check_mount_writable(folder);
  std::error_code ignored;
  if (fs::is_directory(folder, ignored)) return false;
  make_folders(folder.parent_path());
  const int code = ::mkdir(folder.c_str(), mode) == 0 ? 0 : errno;
  if (code != 0 && !fs::is_directory(folder, ignored))
    throw system_failure(folder.string(), "make the folder", code);
  sync_folder(folder.parent_path());
  return code == 0;
}

void create_file(const fs::path& path, mode_t mode) {
  if (!Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)))
    throw system_failure(path.string(), "create", errno);
}

void move_file(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    throw system_failure(to.string(), "put the file in place", errno);
  }
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) {
    throw system_failure(path.string(), "remove", errno);
  }
}

bool path_exists(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  throw system_failure(path.string(), "examine", errno);
}

}  // namespace headrace::storage::local
