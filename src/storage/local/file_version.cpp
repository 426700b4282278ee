#include "storage/local/file_version.hpp"

#include <linux/magic.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "format/packed/packed.hpp"
#include "storage/local/file_io.hpp"
#include "util/arithmetic.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::storage::local {
namespace {

// Whether inode numbers last, and a ctime moves only when its file is changed. Network and FUSE
// file systems promise neither.
bool has_exact_status(const struct statfs& mount) {
  constexpr std::array<std::uint64_t, 5> types{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                               TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
  return std::ranges::count(types, static_cast<std::uint64_t>(mount.f_type)) > 0;
}

std::int64_t ctime_of(const struct stat& status) {
  return status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec;
}

std::string first_page(int descriptor, const StoreTraits& file) {
  std::string page(std::min(file.size, 4 * KiB), '\0');
  perform_whole(descriptor,
                {Direction::read, 0, std::as_writable_bytes(std::span(page)), page.size()}, file);
  return page;
}

std::uint32_t sum_of(std::string_view page) { return crc32c(std::as_bytes(std::span(page))); }

Error rewritten_error(const StoreTraits& file) {
  return {ErrorKind::storage, file.name + ": was changed while it was being read; load it again",
          ErrorCause::changed};
}

}  // namespace

struct stat status_of_open_file(const StoreTraits& file) {
  struct stat now{};
  if (::fstat(file.descriptor, &now) != 0) throw system_failure(file.name, "examine", errno);
  return now;
}

void check_file_unchanged(const struct stat& opened, const struct stat& now,
                          const StoreTraits& file, StayedOpen stayed_open) {
  const auto version = [stayed_open](const struct stat& status) {
    const timespec& time = stayed_open == StayedOpen::yes ? status.st_mtim : status.st_ctim;
    return std::tie(status.st_dev, status.st_ino, status.st_size, time.tv_sec, time.tv_nsec);
  };
  if (version(now) == version(opened)) return;
  if (now.st_ino == opened.st_ino && now.st_size < opened.st_size)
    throw io_failure(file, Direction::read, static_cast<std::uint64_t>(now.st_size), 0);
  throw rewritten_error(file);
}

FileVersion::FileVersion(const std::filesystem::path& path, int descriptor,
                         const struct stat& opened, const struct statfs& mount, bool trusts_dates)
    : path_(std::filesystem::absolute(path)), opened_(opened) {
  const std::string page = first_page(
      descriptor, {.name = path.string(), .size = static_cast<std::uint64_t>(opened.st_size)});
  first_page_sum_ = sum_of(page);
  const bool shows_all =
      std::cmp_equal(page.size(), opened.st_size) || format::packed::begins_with_checksum(page);
  relies_on_ctime_ = has_exact_status(mount) && !shows_all && !trusts_dates;
}

std::string FileVersion::text() const {
  return fmt::format("{}.{} {} {}", opened_.st_mtim.tv_sec, opened_.st_mtim.tv_nsec,
                     relies_on_ctime_ ? opened_.st_ino : 0, first_page_sum_);
}

FileStatus FileVersion::status_of(const struct stat& status) const {
  if (!relies_on_ctime_) return {};
  return {ctime_of(status), {status.st_nlink, status.st_mode, status.st_uid, status.st_gid}};
}

void FileVersion::check(const StoreTraits& file) const {
  const struct stat now = status_of_open_file(file);
  check_file_unchanged(opened_, now, file, StayedOpen::yes);
  if (ctime_of(now) == ctime_of(opened_)) return;
  if (sum_of(first_page(file.descriptor, file)) != first_page_sum_) throw rewritten_error(file);
  if (!status_of(now).shows_write_since(status())) return;
  // A rename moves the ctime too.
  if (struct stat named{}; ::stat(path_.c_str(), &named) == 0 && named.st_ino == now.st_ino)
    throw hidden_write_error(file.name);
}

}  // namespace headrace::storage::local
