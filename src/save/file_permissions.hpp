// The permissions of the files that a save or a copy writes on a drive.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "permissions.hpp"

namespace headrace {

/// Finds the permissions that a new file inherits from what the file replaces.
class ReplacedPermissions {
 public:
  /// The permissions of the file at `path`, if there is one. Shards get new names in each save, so
  /// a file of a model or a step otherwise takes the narrowest of those that the folder holds.
  /// Unset if the new file replaces nothing.
  std::optional<Permissions> find(const std::filesystem::path& path);

 private:
  using IsPartOfModel = bool (*)(std::string_view name);

  const std::optional<Permissions>& narrowest(const std::filesystem::path& folder,
                                              IsPartOfModel belongs);

  std::map<std::filesystem::path, std::map<IsPartOfModel, std::optional<Permissions>>> narrowest_;
};

/// Makes the folder `to` and any missing ones between it and `root`, each no wider than the folder
/// that it is a copy of. `from` is the source of `to`. The result has the mode bits that the files
/// in `to` may have: none for users whom a source folder keeps out and whom no copy of one does.
mode_t copy_folders(const std::filesystem::path& from, const std::filesystem::path& to,
                    const std::filesystem::path& root);

}  // namespace headrace
