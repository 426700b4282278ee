// Telling whether a local file is still as it was when it was opened.
#pragma once

#include <sys/stat.h>
#include <sys/vfs.h>

#include <filesystem>

#include "storage/store.hpp"

namespace headrace::storage::local {

/// Calls fstat on the store's descriptor, and throws if that fails.
struct stat status_of_open_file(const StoreTraits& file);

/// The inode number of a closed file may pass to a new one with any mtime, so then the ctime is
/// compared. For a file that stayed open it is the mtime, since a rename changes the ctime.
enum class StayedOpen : std::uint8_t { no, yes };

/// Throws unless the two results of stat are of one file with the same content.
void check_file_unchanged(const struct stat& opened, const struct stat& now,
                          const StoreTraits& file, StayedOpen stayed_open);

/// A rewrite can keep a file's size and mtime. It then shows in the first page of a file that
/// begins with a checksum, and perhaps only in the ctime of any other.
class FileVersion {
 public:
  /// Reads the file's first page.
  FileVersion(const std::filesystem::path& path, int descriptor, const struct stat& opened,
              const struct statfs& mount, bool trusts_dates);

  /// See StoreTraits::version.
  std::string text() const;
  FileStatus status() const { return status_of(opened_); }
  /// Throws if the open file has changed.
  void check(const StoreTraits& file) const;

 private:
  FileStatus status_of(const struct stat& status) const;

  std::filesystem::path path_;  // absolute
  struct stat opened_;
  bool relies_on_ctime_;
  std::uint32_t first_page_sum_;
};

}  // namespace headrace::storage::local
