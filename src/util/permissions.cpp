#include "util/permissions.hpp"

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

namespace headrace::inline util {
namespace {

constexpr const char* acl_attribute = "system.posix_acl_access";

// The group keeps only the rights that every user has.
mode_t without_group_privileges(mode_t mode) {
  return mode & (S_IRWXU | ((mode & S_IRWXO) << 3U) | S_IRWXO);
}

std::string acl_of(const char* path) {
  const auto read = [&](std::string& out) {
    return static_cast<std::size_t>(
        std::max<ssize_t>(0, ::getxattr(path, acl_attribute, out.data(), out.size())));
  };
  std::string acl;
  acl.resize(read(acl));  // an empty buffer asks for the size
  if (!acl.empty()) acl.resize(read(acl));
  return acl;
}

}  // namespace

// With an ACL, the group's bits are the ACL's mask, and not the group's rights.
mode_t Permissions::widest_mode_for(gid_t other_group) const {
  return other_group == group && acl.empty() ? mode : without_group_privileges(mode);
}

std::optional<Permissions> permissions_of(const std::filesystem::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return Permissions{status.st_mode & ACCESSPERMS, status.st_uid, status.st_gid,
                     acl_of(path.c_str())};
}

void set_permissions(const std::filesystem::path& path, const Permissions& permissions) {
  const char* file = path.c_str();
  const std::string& acl = permissions.acl;
  ::removexattr(file, acl_attribute);  // the folder's default ACL may have given the file one
  const bool is_exact =
      ::chown(file, static_cast<uid_t>(-1), permissions.group) == 0 &&
      (acl.empty() || ::setxattr(file, acl_attribute, acl.data(), acl.size(), 0) == 0);
  ::chmod(file, is_exact ? permissions.mode : without_group_privileges(permissions.mode));
  // Only root may give a file away.
  [[maybe_unused]] const int result = ::chown(file, permissions.owner, static_cast<gid_t>(-1));
}

}  // namespace headrace::inline util
