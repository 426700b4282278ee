#include "util/files.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <string>

#include "util/error.hpp"
#include "util/handles.hpp"
#include "util/mount_trial.hpp"
#include "util/permissions.hpp"

namespace headrace::inline util {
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

// Whether the path must be written in place, as a pipe must, or a file that the shell has opened
// for this process.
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

}  // namespace

fs::path resolve_links(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : real;
}

std::vector<fs::directory_entry> entries_of(const fs::path& folder, std::error_code& error) {
  std::vector<fs::directory_entry> entries;
  const auto read = [&] {
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
         entry.increment(error)) {
      entries.push_back(*entry);
    }
  };
  // A folder's time lags by up to a tick of the kernel's clock.
  const auto start = fs::file_time_type::clock::now() - std::chrono::milliseconds(20);
  read();
  if (std::error_code ignored; error || fs::last_write_time(folder, ignored) < start)
    return entries;
  read();
  const auto name_of = [](const fs::directory_entry& entry) -> const std::string& {
    return entry.path().native();
  };
  std::ranges::sort(entries, {}, name_of);
  entries.erase(std::ranges::unique(entries, {}, name_of).begin(), entries.end());
  return entries;
}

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
      ::access(resolve_links(path).parent_path().c_str(), W_OK) != 0) {
    throw system_failure(path.string(), "write", errno);
  }
  check_mount_writable(resolve_links(path));
}

void check_file_type(const fs::path& path, std::string_view mark, std::string_view kind) {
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
  const fs::path real = resolve_links(path);
  const fs::path temporary = real.parent_path() / fmt::format(".headrace-part-{}", getpid());
  const auto old = permissions_of(real);
  const Descriptor file(
      ::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666));
  if (file && old) set_permissions(temporary, *old);
  if (write_all(file, text) && ::fsync(file.get()) == 0 &&
      ::rename(temporary.c_str(), real.c_str()) == 0) {
    return;
  }
  const int code = errno;
  if (file) ::unlink(temporary.c_str());
  throw system_failure(path.string(), "write", code);
}

}  // namespace headrace::inline util

namespace headrace::inline util {
namespace {

namespace fs = std::filesystem;

// An empty `user` means the user of this process. The result is empty if there is no such user.
std::string home_of(const std::string& user) {
  const char* variable = std::getenv("HOME");
  if (user.empty() && variable != nullptr && *variable != '\0') return variable;
  passwd entry{};
  passwd* found = nullptr;
  std::string buffer(1U << 16U, '\0');
  user.empty() ? ::getpwuid_r(::getuid(), &entry, buffer.data(), buffer.size(), &found)
               : ::getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? entry.pw_dir : "";
}

}  // namespace

std::optional<std::string> read_small_file(const fs::path& path, std::uint64_t max_size) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  std::string text;
  std::array<char, 4096> block{};
  while (text.size() <= max_size) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), block.data(), block.size()));
    if (count < 0) return std::nullopt;
    if (count == 0) return text;
    text.append(block.data(), static_cast<std::size_t>(count));
  }
  errno = EFBIG;
  return std::nullopt;
}

fs::path expand_home(const fs::path& path) {
  const std::string& text = path.native();
  if (!text.starts_with('~')) return path;
  const std::string user = text.substr(1, text.find('/') - 1);
  const std::string home = home_of(user);
  if (home.empty()) return path;
  fs::path expanded = home + text.substr(1 + user.size());
  // A program that did not expand the path has made a folder named "~". Ignoring a run that lies
  // in that folder would start its training afresh.
  if (std::error_code ignored; fs::exists(path, ignored) && !fs::exists(expanded, ignored)) {
    fail(ErrorKind::argument,
         "{0}: means {1}, which does not exist, but ./{0} does; move it, or give that path", text,
         expanded.string());
  }
  return expanded;
}

}  // namespace headrace::inline util
