#include "file_permissions.hpp"

#include <sys/stat.h>

#include "durable.hpp"
#include "folder.hpp"
#include "manifest.hpp"
#include "names.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

bool is_part_of_model(std::string_view name) {
  const std::string original = original_name(name);
  return original == usual_model_name || name == usual_index_name ||
         (name.starts_with("model-") && original.find("-of-") != std::string::npos);
}

bool is_part_of_step(std::string_view name) {
  return name == manifest_name || step_shard_of(name).has_value();
}

// The mode bits of the classes of users that may enter a folder of this mode.
mode_t admitted_by(mode_t mode) {
  return S_IRWXU | ((mode & S_IXGRP) != 0 ? S_IRWXG : 0U) | ((mode & S_IXOTH) != 0 ? S_IRWXO : 0U);
}

// The mode bits of the classes of users that can reach a folder, from the top of the copy.
struct Reach {
  mode_t source = ACCESSPERMS;
  mode_t destination = ACCESSPERMS;
};

Reach copy_folder(const fs::path& from, const fs::path& to, const fs::path& root) {
  if (to == root) make_folders(to.parent_path());
  const Reach reach =
      to == root ? Reach() : copy_folder(from.parent_path(), to.parent_path(), root);
  const auto source = permissions_of(from);
  const bool is_new = make_folders(to, source ? source->mode | S_IRWXU : ACCESSPERMS);
  const auto copy = permissions_of(to);
  if (!source || !copy) return reach;
  const mode_t widest = source->widest_mode_for(copy->group) | S_IRWXU;
  if (is_new && (copy->mode & ~widest) != 0) {
    std::error_code ignored;
    fs::permissions(to, static_cast<fs::perms>(ACCESSPERMS & ~widest), fs::perm_options::remove,
                    ignored);
  }
  return {reach.source & admitted_by(widest),
          reach.destination & admitted_by(is_new ? copy->mode & widest : copy->mode)};
}

}  // namespace

std::optional<Permissions> ReplacedPermissions::find(const fs::path& path) {
  if (auto own = permissions_of(path)) return own;
  const std::string name = path.filename();
  for (const IsPartOfModel belongs : {is_part_of_model, is_part_of_step}) {
    if (belongs(name)) return narrowest(path.parent_path(), belongs);
  }
  // A packed file replaces its plain form, and the other way round.
  return permissions_of(path.parent_path() /
                        (plain_name(name) == name ? packed_name(name) : original_name(name)));
}

const std::optional<Permissions>& ReplacedPermissions::narrowest(const fs::path& folder,
                                                                 IsPartOfModel belongs) {
  const auto [entry, is_first_use] = narrowest_[folder].try_emplace(belongs);
  std::optional<Permissions>& result = entry->second;
  if (!is_first_use) return result;
  for (const std::string& name : names_if_any(folder)) {
    const auto next = belongs(name) ? permissions_of(folder / name) : std::nullopt;
    if (!next) continue;
    if (!result) result = next;
    const bool has_same_users = next->group == result->group && next->acl == result->acl;
    result->mode &= has_same_users ? next->mode : next->widest_mode_for(result->group);
  }
  return result;
}

mode_t copy_folders(const fs::path& from, const fs::path& to, const fs::path& root) {
  const Reach reach = copy_folder(from, to, root);
  return reach.source | (ACCESSPERMS & ~reach.destination);
}

}  // namespace headrace
