#include "checkpoint/file_permissions.hpp"

#include <sys/stat.h>

#include "format/manifest.hpp"
#include "format/names.hpp"
#include "storage/local/file_system.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;

bool belongs_to_model(std::string_view name) {
  const std::string original = format::original_name(name);
  return original == format::usual_model_name || name == format::usual_index_name ||
         (name.starts_with("model-") && original.find("-of-") != std::string::npos);
}

bool belongs_to_step(std::string_view name) {
  return name == format::manifest_name || format::step_shard_of(name).has_value();
}

// The mode bits of the classes of users that may enter a folder of this mode.
mode_t admitted_by(mode_t mode) {
  return S_IRWXU | ((mode & S_IXGRP) != 0 ? S_IRWXG : 0U) | ((mode & S_IXOTH) != 0 ? S_IRWXO : 0U);
}

// The mode bits of the classes of users that may enter a folder, from the top of the copy.
struct FolderAccess {
  mode_t source = ACCESSPERMS;
  mode_t destination = ACCESSPERMS;
};

FolderAccess copy_folder(const storage::Location& from, const fs::path& to, const fs::path& root) {
  if (to == root) storage::local::make_folders(to.parent_path());
  const FolderAccess allowed =
      to == root ? FolderAccess() : copy_folder(from.parent(), to.parent_path(), root);
  const auto source = local_permissions(from);
  const bool is_new =
      storage::local::make_folders(to, source ? source->mode | S_IRWXU : ACCESSPERMS);
  const auto copy = permissions_of(to);
  if (!source || !copy) return allowed;
  const mode_t widest = source->widest_mode_for(copy->group) | S_IRWXU;
  if (is_new && (copy->mode & ~widest) != 0) {
    std::error_code ignored;
    fs::permissions(to, static_cast<fs::perms>(ACCESSPERMS & ~widest), fs::perm_options::remove,
                    ignored);
  }
  return {allowed.source & admitted_by(widest),
          allowed.destination & admitted_by(is_new ? copy->mode & widest : copy->mode)};
}

}  // namespace

std::optional<Permissions> ReplacedPermissions::find(const fs::path& path) {
  if (auto own = permissions_of(path)) return own;
  const std::string name = path.filename();
  for (const NameFilter belongs : {belongs_to_model, belongs_to_step}) {
    if (belongs(name)) return narrowest(path.parent_path(), belongs);
  }
  // A packed file replaces its plain form, and the other way round.
  return permissions_of(path.parent_path() / (format::plain_name(name) == name
                                                  ? format::packed_name(name)
                                                  : format::original_name(name)));
}

const std::optional<Permissions>& ReplacedPermissions::narrowest(const fs::path& folder,
                                                                 NameFilter belongs) {
  const auto [entry, is_first_use] = narrowest_[folder].try_emplace(belongs);
  std::optional<Permissions>& result = entry->second;
  if (!is_first_use) return result;
  for (const std::string& name : storage_.names_if_any(storage::Location::local(folder))) {
    const auto next = belongs(name) ? permissions_of(folder / name) : std::nullopt;
    if (!next) continue;
    if (!result) result = next;
    const bool has_same_users = next->group == result->group && next->acl == result->acl;
    result->mode &= has_same_users ? next->mode : next->widest_mode_for(result->group);
  }
  return result;
}

std::optional<Permissions> local_permissions(const storage::Location& location) {
  return location.is_local() ? permissions_of(location.path()) : std::nullopt;
}

mode_t copy_folders(const storage::Location& from, const fs::path& to, const fs::path& root) {
  const FolderAccess allowed = copy_folder(from, to, root);
  return allowed.source | (ACCESSPERMS & ~allowed.destination);
}

}  // namespace headrace::checkpoint
