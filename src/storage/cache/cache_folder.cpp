#include "storage/cache/cache_folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "headrace/report.hpp"
#include "node/system.hpp"
#include "storage/hasher.hpp"
#include "storage/location.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/mount_trial.hpp"

namespace headrace::storage::cache {
namespace {

namespace fs = std::filesystem;
using File = CacheFolder::File;

constexpr std::size_t name_size = 64;  // the digits of a SHA-256

fs::path folder_of(const std::string& given) {
  if (Location::is_url(given))
    fail(ErrorKind::argument, "the option cache_dir must be a local folder");
  std::error_code ignored;
  return fs::absolute(expand_home(fs::path(given)), ignored) / "objects-v1";
}

// Locks an entry that nobody uses, so that nobody starts to. The result is false if it is in use.
Descriptor lock_if_idle(const File& file) {
  Descriptor opened(::open(file.path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC));
  const bool is_in_use = ::flock(opened.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  return is_in_use ? Descriptor() : std::move(opened);
}

// Removes idle entries from the front until `total` is within `size`.
std::vector<File> evict(const std::vector<File>& files, std::uint64_t& total, std::uint64_t size) {
  std::vector<File> removed;
  for (const File& file : files) {
    if (total <= size) break;
    if (const Descriptor locked = lock_if_idle(file); !locked || ::unlink(file.path.c_str()) != 0)
      continue;
    total -= file.on_disk;
    removed.push_back(file);
  }
  return removed;
}

std::uint64_t on_disk(const std::vector<File>& files) {
  std::uint64_t total = 0;
  for (const File& file : files) total += file.on_disk;
  return total;
}

fs::path nearest_existing(fs::path path) {
  for (std::error_code ignored; !fs::exists(path, ignored) && path.has_relative_path();)
    path = path.parent_path();
  return path;
}

}  // namespace

std::uint64_t drive_for(const fs::path& path) {
  struct stat status{};
  return ::stat(nearest_existing(path).c_str(), &status) == 0 ? status.st_dev : 0;
}

std::uint64_t space_to_fill(const fs::path& folder) {
  constexpr std::uint64_t max_headroom = 1024 * MiB;
  std::error_code ignored;
  const fs::space_info space = fs::space(folder, ignored);
  return space.available - std::min({max_headroom, space.capacity / 50, space.available});
}

CacheFolder::CacheFolder(const node::Settings& settings)
    : path_(folder_of(settings.cache_dir)), bound_(settings.cache_size) {}

fs::path CacheFolder::path_for(std::string_view key) const { return path_ / sha256_of(key); }

std::uint64_t CacheFolder::bound() const {
  std::error_code ignored;
  return bound_ != node::Settings::share_of_drive
             ? bound_
             : fs::space(nearest_existing(path_), ignored).capacity / 2;
}

std::vector<File> CacheFolder::files() const {
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator entry(path_, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    struct stat status{};
    if (name.size() != name_size ||
        name.find_first_not_of("0123456789abcdef") != std::string::npos ||
        ::lstat(entry->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) {
      continue;
    }
    files.push_back({entry->path(), static_cast<std::uint64_t>(status.st_blocks) * 512,
                     static_cast<std::uint64_t>(status.st_size),
                     static_cast<double>(status.st_mtim.tv_sec) +
                         static_cast<double>(status.st_mtim.tv_nsec) / 1e9});
  }
  if (error && error.value() != ENOENT)
    throw system_failure(path_.string(), "list the folder", error.value());
  std::ranges::sort(files, {}, &File::used_at);
  return files;
}

Descriptor CacheFolder::lock() const {
  check_mount_writable(path_);
  std::error_code error;
  fs::create_directories(path_.parent_path(), error);
  // The folder is private, since its objects may have needed credentials to read.
  if (error || (::mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST)) {
    throw system_failure(path_.string(), "make the folder", error ? error.value() : errno);
  }
  Descriptor file(
      ::open((path_ / "lock").c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (!file) throw system_failure(path_.string(), "write in the folder", errno);
  file.keep_from_children();
  // The wait is bounded, since the lock's holder may have been suspended.
  const auto end = Clock::now() + std::chrono::seconds(5);
  while (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (Clock::now() > end) throw system_failure(path_.string(), "lock the folder", ETIMEDOUT);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return file;
}

CacheEntry CacheFolder::admit(const fs::path& path,
                              const CacheEntry::Description& description) const {
  const Descriptor locked = lock();
  if (!node::is_within(node::Quota::cache_entries, locked.get()))
    throw system_failure(path_.string(), "keep another object open", EMFILE);
  std::vector<File> idle = files();
  const std::uint64_t room = std::min(bound(), on_disk(idle) + space_to_fill(path_));

  // An entry that is in use may yet be filled.
  std::uint64_t total = CacheEntry::file_size_for(description.size);
  std::erase_if(idle, [&](const File& file) {
    if (file.path == path) return true;
    const bool is_in_use = !lock_if_idle(file);
    if (is_in_use) total += file.when_full;
    return is_in_use;
  });
  if (total <= room) {
    total += on_disk(idle);
    evict(idle, total, room);
  }
  if (total > room) {
    throw Error(ErrorKind::storage,
                fmt::format("{}: has room for {}, and needs {} for this and what is in use",
                            path_.parent_path().string(), format_bytes(room), format_bytes(total)),
                ErrorCause::no_space);
  }
  return CacheEntry::create(path, description);
}

bool CacheFolder::remove(const CacheEntry& entry) const {
  try {
    const Descriptor locked = lock();
    return entry.unlink();
  } catch (const Error&) {
    return false;
  }
}

std::vector<File> CacheFolder::prune(std::uint64_t size) const {
  if (files().empty()) return {};
  const Descriptor locked = lock();
  const std::vector<File> all = files();
  std::uint64_t total = on_disk(all);
  // An entry that a crash left empty takes no space, and must still go with all the others.
  if (size == 0) ++total;
  return evict(all, total, size);
}

}  // namespace headrace::storage::cache
