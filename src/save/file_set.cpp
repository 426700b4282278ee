#include "file_set.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <set>

#include "copy_marker.hpp"
#include "durable.hpp"
#include "entry_files.hpp"
#include "fail.hpp"
#include "file_permissions.hpp"
#include "folder.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// A file can be renamed only within its mount. All buckets get the same value.
std::pair<std::uint64_t, std::uint64_t> mount_of(const fs::path& folder) {
  struct statx facts{};
  if (!is_url(folder)) ::statx(AT_FDCWD, folder.c_str(), 0, STATX_MNT_ID, &facts);
  return {makedev(facts.stx_dev_major, facts.stx_dev_minor), facts.stx_mnt_id};
}

bool is_listing(const FileErrand& errand) { return is_listing_name(file_name_of(errand.to)); }

// No loader takes a shard of a new generation before an index or a manifest names it. And packing
// or unpacking a file beside itself changes no tensor.
bool is_safe_alone(const FileErrand& errand) {
  return has_generation(file_name_of(errand.to)) || marked_generation(file_name_of(errand.to)) ||
         real_path(parent_of(anchored(errand.from))) == real_path(parent_of(errand.to));
}

}  // namespace

void FileSet::add(const FileErrand& errand, Fill fill) {
  if (std::error_code ignored;
      fs::is_other(errand.to, ignored) || fs::is_directory(errand.to, ignored)) {
    fail(ErrorKind::argument, "{}: is not a regular file, so it is not replaced",
         errand.to.string());
  }
  File& file = files_.emplace_back(File{&errand, std::move(fill), prepare_folder(errand).draft});
  if (!is_url(errand.to) || has_generation(file_name_of(errand.to))) write(file);
}

const FileSet::Folder& FileSet::prepare_folder(const FileErrand& errand) {
  const fs::path folder = parent_of(errand.to);
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
  if (!root_ || is_url(folder)) {
    make_folders(folder);
    return folders_[folder] = {&draft_for(folder, file_name_of(errand.to)), ACCESSPERMS};
  }
  const mode_t widest_mode = copy_folders(parent_of(anchored(errand.from)), folder, *root_);
  // With this subject, the copy takes turns with sharded saves into its root, too.
  draft_for(*root_, usual_index_name);
  return folders_[folder] = {&draft_for(folder, usual_index_name), widest_mode};
}

Draft& FileSet::draft_for(const fs::path& folder, std::string_view subject) {
  auto& draft = drafts_by_mount_[mount_of(folder)];
  if (!draft) draft = begin_draft(folder, subject, context_);
  return *draft;
}

void FileSet::write(File& file) {
  const FileErrand& errand = *file.errand;
  auto source = permissions_of(errand.from);
  if (!source) source = permissions_of(packed_name(errand.from));
  if (source) source->mode &= prepare_folder(errand).widest_mode;
  file.written = file.draft->new_copy(errand.to, source);
  const auto store = context_.runtime.open(file.written, Opening::draft);
  file.fill(*store);
  store->sync();
}

void FileSet::place(const std::function<bool(const FileErrand&)>& is_chosen) {
  std::set<fs::path> changed;
  for (File& file : files_) {
    if (!is_chosen(*file.errand)) continue;
    if (file.written.empty()) write(file);
    file.draft->place(file.written, file.errand->to);
    changed.insert(parent_of(file.errand->to));
  }
  for (const fs::path& folder : changed) sync_folder(folder);
}

void FileSet::retire_shadowing_files() const {
  std::set<fs::path> kept;
  for (const File& file : files_)
    kept.insert({real_path(file.errand->to), real_path(anchored(file.errand->from))});
  for (const File& file : files_) {
    const fs::path& saved = file.errand->to;
    // Whatever else a step's folder holds is the user's.
    if (is_safe_alone(*file.errand) || step_of(file_name_of(parent_of(saved)))) continue;
    auto shadowing = files_shadowing(saved, context_.runtime);
    std::erase_if(shadowing, [&](const fs::path& path) {
      // A lone index may lack its shards, so it replaces nothing.
      return kept.contains(real_path(path)) ||
             (!root_ && (is_listing(*file.errand) || !replaces_model(saved, path)));
    });
    retire(shadowing, context_.runtime);
  }
}

void FileSet::commit() {
  std::map<fs::path, std::vector<std::string>> names_by_folder;
  std::size_t count = 0;
  for (const File& file : files_) {
    if (is_safe_alone(*file.errand)) continue;
    names_by_folder[parent_of(file.errand->to)].push_back(file_name_of(file.errand->to));
    ++count;
  }
  std::vector<CopyMarker> markers;
  if (root_) {
    for (const auto& [folder, names] : names_by_folder)
      markers.emplace_back(folder, names, *folders_.at(folder).draft, context_.runtime);
  }
  if (count > 1) {
    for (CopyMarker& marker : markers) marker.write();
    // Other tools know no marker, but they refuse shards that have no index.
    for (const File& file : files_) {
      if (is_index_name(file.errand->to.native()) && !is_safe_alone(*file.errand))
        retire({file.errand->to}, context_.runtime);
    }
  }
  place(std::not_fn(is_listing));
  place(is_listing);
  retire_shadowing_files();
  for (CopyMarker& marker : markers) marker.finish();
  for (const File& file : files_) report_rivals(file.errand->to, context_);
}

}  // namespace headrace
