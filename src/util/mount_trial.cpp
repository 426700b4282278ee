#include "util/mount_trial.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <atomic>
#include <random>

#include "util/error.hpp"
#include "util/handles.hpp"

namespace headrace::inline util {
namespace {

namespace fs = std::filesystem;

enum class Trial : std::uint8_t { passed, undecided, no_rename, only_in_sequence };

// The result of a trial whose last call has failed.
Trial if_unsupported(Trial result) {
  for (const int code : {ENOSYS, ENOTSUP, EPERM, EINVAL, ESPIPE}) {
    if (errno == code) return result;
  }
  return Trial::undecided;
}

Trial try_file(const fs::path& path, const fs::path& new_path) {
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return Trial::undecided;
  if (::pwrite(file.get(), "", 1, 1) < 0 || ::pwrite(file.get(), "", 1, 0) < 0)
    return if_unsupported(Trial::only_in_sequence);
  file = Descriptor();
  return ::rename(path.c_str(), new_path.c_str()) == 0 ? Trial::passed
                                                       : if_unsupported(Trial::no_rename);
}

// An empty folder is tried before a file. A bucket's mount may forbid removing files, but it keeps
// an empty folder to itself.
Trial try_mount(const fs::path& parent) {
  std::random_device random;
  const fs::path first = parent / fmt::format(".headrace-trial-{:08x}{:08x}", random(), random());
  const fs::path second = first.native() + "-renamed";
  if (::mkdir(first.c_str(), 0700) != 0) return Trial::undecided;
  const bool is_renamed = ::rename(first.c_str(), second.c_str()) == 0;
  const Trial result =
      is_renamed ? try_file(second / "first", second / "second") : if_unsupported(Trial::no_rename);
  std::error_code ignored;
  fs::remove_all(is_renamed ? second : first, ignored);
  return result;
}

}  // namespace

void check_mount_writable(const fs::path& path) {
  fs::path folder = path;
  struct stat status{};
  while (::stat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode)) {
    if (!folder.has_relative_path()) return;
    folder = folder.parent_path();
  }
  // A trial takes several requests to a server, so the last mount that passed is not tried again.
  static std::atomic<dev_t> passed = 0;
  struct statfs mount{};
  if (status.st_dev == passed || ::statfs(folder.c_str(), &mount) != 0 ||
      (mount.f_type != FUSE_SUPER_MAGIC && mount.f_type != V9FS_MAGIC)) {
    return;
  }
  const Trial result = try_mount(folder);
  if (result == Trial::passed) passed = status.st_dev;
  if (result == Trial::passed || result == Trial::undecided) return;
  const bool renames = result != Trial::no_rename;
  throw Error(ErrorKind::storage,
              fmt::format("{}: is on a mount that {}, so nothing was written; for a bucket, save "
                          "to its s3:// URL, or write to a drive and upload with 'headrace cp'",
                          path.string(), renames ? "writes only in sequence" : "cannot rename"),
              ErrorCause::unsupported, renames ? ESPIPE : ENOSYS);
}

}  // namespace headrace::inline util
