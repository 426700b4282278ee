// The permissions of the files that a save or a copy writes on a drive.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "storage/backend.hpp"
#include "util/permissions.hpp"

namespace headrace::checkpoint {

/// Finds the permissions that a new file inherits from what the file replaces.
class ReplacedPermissions {
 public:
  explicit ReplacedPermissions(storage::Backend& storage) : storage_(storage) {}

  /// The permissions of the file at `path`, if there is one. Shards get new names in each save, so
  /// a file of a model or a step otherwise takes the narrowest of those that the folder holds.
  /// Unset if the new file replaces nothing.
  std::optional<Permissions> find(const std::filesystem::path& path);

 private:
  using NameFilter = bool (*)(std::string_view name);

  const std::optional<Permissions>& narrowest(const std::filesystem::path& folder,
                                              NameFilter belongs);

  storage::Backend& storage_;
  std::map<std::filesystem::path, std::map<NameFilter, std::optional<Permissions>>> narrowest_;
};

/// Like `permissions_of`, but unset for a location that is not on a drive.
std::optional<Permissions> local_permissions(const storage::Location& location);

/// Makes the folder `to` as a copy of `from`, and any missing folders between `root` and `to`. None
/// gets wider permissions than its source. Returns the mode bits that the files in `to` may have:
/// those exclude users whom a source folder keeps out, unless a destination folder does so too.
mode_t copy_folders(const storage::Location& from, const std::filesystem::path& to,
                    const std::filesystem::path& root);

}  // namespace headrace::checkpoint
