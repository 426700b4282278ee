#include "headrace/detail/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>

#include "fail.hpp"
#include "handles.hpp"
#include "permissions.hpp"
#include "same_file.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

bool write_all(const Descriptor& file, std::string_view text) {
  while (file && !text.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(file.get(), text.data(), text.size()));
    if (count < 0) return false;
    text.remove_prefix(static_cast<std::size_t>(count));
  }
  return static_cast<bool>(file);
}

// Such as a pipe, or a file that the shell has opened for this process. It is written in place.
bool is_special(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored) || path.native().starts_with("/dev/fd/") ||
         still_names(path, STDOUT_FILENO) || still_names(path, STDERR_FILENO);
}

Descriptor open_special(const fs::path& path) {
  for (const int standard : {STDOUT_FILENO, STDERR_FILENO}) {
    if (still_names(path, standard)) return Descriptor(::fcntl(standard, F_DUPFD_CLOEXEC, 0));
  }
  return Descriptor(::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
}

fs::path followed(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : real;
}

}  // namespace

void drop_from_page_cache(const fs::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return;
  ::fdatasync(file.get());
  ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
}

void check_replaceable(const fs::path& path) {
  if (is_special(path)) return;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) throw system_failure(path.string(), "write", EISDIR);
  if ((::access(path.c_str(), W_OK) != 0 && errno != ENOENT) ||
      ::access(followed(path).parent_path().c_str(), W_OK) != 0) {
    throw system_failure(path.string(), "write", errno);
  }
}

void check_own_kind(const fs::path& path, std::string_view mark, std::string_view kind) {
  if (is_special(path)) return;
  std::string start(256, '\0');
  std::ifstream file(path, std::ios::binary);
  if (file.read(start.data(), std::ssize(start)).gcount() == 0 ||
      start.find(mark) != std::string::npos)
    return;
  fail(ErrorKind::argument, "{}: exists and is not {}, so it is not replaced; name another file",
       path.string(), kind);
}

void replace_file(const fs::path& path, std::string_view text) {
  check_replaceable(path);
  if (is_special(path)) {
    if (write_all(open_special(path), text)) return;
    throw system_failure(path.string(), "write", errno);
  }
  const fs::path real = followed(path);
  const fs::path part = real.parent_path() / fmt::format(".headrace-part-{}", getpid());
  const auto old = permissions_of(real);
  const Descriptor file(
      ::open(part.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666));
  if (file && old) set_permissions(part, *old);
  if (write_all(file, text) && ::fsync(file.get()) == 0 &&
      ::rename(part.c_str(), real.c_str()) == 0) {
    return;
  }
  const int code = errno;
  if (file) ::unlink(part.c_str());
  throw system_failure(path.string(), "write", code);
}

}  // namespace headrace::detail
