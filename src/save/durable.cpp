#include "durable.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "fail.hpp"
#include "handles.hpp"
#include "home.hpp"
#include "objects.hpp"

namespace headrace {

namespace fs = std::filesystem;

void sync_folder(const fs::path& folder) {
  if (is_url(folder)) return;
  const Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // File systems that commit each name at once may not have the call.
  if (opened && (::fsync(opened.get()) == 0 || errno == EINVAL || errno == ENOTSUP)) return;
  throw system_failure(folder.string(), "sync the folder", errno);
}

bool make_folders(const fs::path& folder, mode_t mode) {
  std::error_code ignored;
  if (is_url(folder) || fs::is_directory(folder, ignored)) return false;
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

void remove_file(const fs::path& location, const Runtime& runtime) {
  is_url(location) ? runtime.objects().remove(location) : remove_file(location);
}

bool is_taken(const fs::path& path) {
  struct stat facts{};
  if (::lstat(path.c_str(), &facts) == 0) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  throw system_failure(path.string(), "examine", errno);
}

bool is_taken(const fs::path& location, const Runtime& runtime) {
  return is_url(location) ? is_object(location, runtime) : is_taken(location);
}

fs::path anchored(const fs::path& path) {
  check_location(path);
  if (is_url(path)) return file_name_of(path).empty() ? parent_of(path) : path;
  if (path.empty()) fail(ErrorKind::argument, "the path is empty");
  std::error_code error;
  const fs::path whole = fs::absolute(expand_home(path), error);
  if (error) throw system_failure(path.string(), "find the current folder", error.value());
  return whole.has_filename() ? whole : whole.parent_path();
}

fs::path real_path(const fs::path& path) {
  if (is_url(path)) return path;
  std::error_code error;
  const fs::path real = fs::weakly_canonical(path, error);
  return error ? path : real;
}

}  // namespace headrace
