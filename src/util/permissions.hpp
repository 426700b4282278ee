// Who may use a file, and how a replacement or a copy of the file inherits that.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>

namespace headrace::inline util {

struct Permissions {
  mode_t mode = 0;  ///< The nine permission bits.
  uid_t owner = 0;
  gid_t group = 0;
  std::string acl;  ///< The POSIX access ACL, as the kernel encodes it. Empty if there is none.

  /// The widest mode that a file of `other_group` can have without admitting further users.
  mode_t widest_mode_for(gid_t other_group) const;
};

/// Follows links. Unset if the path cannot be examined.
std::optional<Permissions> permissions_of(const std::filesystem::path& path);

/// Gives a file that this process owns these permissions, as far as the process and the file system
/// allow. If the group or the ACL cannot be set, the mode is narrowed to make up for that.
void set_permissions(const std::filesystem::path& path, const Permissions& permissions);

}  // namespace headrace::inline util
