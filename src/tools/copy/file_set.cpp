#include "tools/copy/file_set.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <set>

#include "checkpoint/entry_files.hpp"
#include "checkpoint/file_permissions.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::tools::copy {
namespace {

namespace fs = std::filesystem;

// One folder's copy marker: a text file that lists the files which a copy is replacing.
class CopyMarker {
 public:
  // Reads the marker that an interrupted copy may have left. `names` are the files that this copy
  // writes. `commit` must outlive the marker.
  CopyMarker(const storage::Location& folder, const std::vector<std::string>& names,
             checkpoint::Commit& commit)
      : location_(folder / model::copy_marker_name), commit_(&commit) {
    for (const std::string& name : names) own_lines_.insert(printable(name));
    const auto earlier = commit.storage().open_if_exists(location_);
    exists_ = earlier != nullptr;
    if (!exists_ || std::ranges::find_first_of(names, model::entry_names) != names.end()) return;
    const std::string text = model::read_listing(*earlier);
    for (const std::string_view line : split(text, '\n')) {
      if (!line.empty() && line != first_line && !own_lines_.contains(std::string(line)))
        earlier_lines_.emplace(line);
    }
  }

  // Call this before any of the files is published.
  void write() {
    own_lines_.insert(earlier_lines_.begin(), earlier_lines_.end());
    write_lines(own_lines_);
  }

  // Call this once all the files are published. The marker stays if it lists files of an earlier
  // copy that this copy has neither replaced nor superseded with an entry file.
  void finish() {
    if (!earlier_lines_.empty()) return write_lines(earlier_lines_);
    if (exists_) checkpoint::remove_durably({location_}, commit_->storage());
  }

 private:
  static constexpr std::string_view first_line =
      "Headrace has not finished writing these files, so each may be old, new or absent:";

  void write_lines(const std::set<std::string>& lines) {
    std::string text = std::string(first_line) + '\n';
    for (const std::string& line : lines) text += line + '\n';
    commit_->write_text(location_, text);
    exists_ = true;
  }

  storage::Location location_;
  checkpoint::Commit* commit_;
  std::set<std::string> own_lines_;
  std::set<std::string> earlier_lines_;
  bool exists_ = false;
};

// Identifies the mount that holds a folder. All buckets get the same value.
std::pair<std::uint64_t, std::uint64_t> mount_key(const storage::Location& folder) {
  struct statx facts{};
  if (folder.is_local()) ::statx(AT_FDCWD, folder.path().c_str(), 0, STATX_MNT_ID, &facts);
  return {makedev(facts.stx_dev_major, facts.stx_dev_minor), facts.stx_mnt_id};
}

// Whether publishing this file alone cannot make a folder load as a mix of old and new. No loader
// takes a shard of a new generation before a listing names it. And packing or unpacking a file
// beside itself changes no tensor.
bool is_safe_alone(const FileCopy& copy) {
  return model::has_generation(copy.to.name()) || format::marked_generation(copy.to.name()) ||
         copy.from.absolute().parent().canonical() == copy.to.parent().canonical();
}

}  // namespace

void FileSet::add(const FileCopy& copy, Write write) {
  const fs::file_status existing = model::local_status(copy.to);
  if (fs::is_other(existing) || fs::is_directory(existing)) {
    fail(ErrorKind::argument, "{}: is not a regular file, so it is not replaced",
         copy.to.redacted());
  }
  prepare_folder(copy);
  File& file = files_.emplace_back(File{&copy, std::move(write)});
  if (copy.to.is_local() || model::has_generation(copy.to.name())) write_file(file);
}

const FileSet::Folder& FileSet::prepare_folder(const FileCopy& copy) {
  const storage::Location folder = copy.to.parent();
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
  if (!root_ || !folder.is_local()) {
    context_.storage().make_folders(folder);
    return folders_[folder] = {&commit_for(folder, copy.to.name()), ACCESSPERMS};
  }
  const mode_t widest_mode =
      checkpoint::copy_folders(copy.from.absolute().parent(), folder.path(), root_->path());
  // With this subject, the copy takes turns with sharded saves into its root, too.
  commit_for(*root_, format::usual_index_name);
  return folders_[folder] = {&commit_for(folder, format::usual_index_name), widest_mode};
}

checkpoint::Commit& FileSet::commit_for(const storage::Location& folder, std::string_view subject) {
  return commits_by_mount_.try_emplace(mount_key(folder), folder, subject, context_).first->second;
}

void FileSet::write_file(File& file) {
  const FileCopy& copy = *file.copy;
  const Folder& folder = prepare_folder(copy);
  auto source = checkpoint::local_permissions(copy.from);
  if (!source)
    source =
        checkpoint::local_permissions(copy.from.parent() / format::packed_name(copy.from.name()));
  if (source) source->mode &= folder.widest_mode;
  const auto store =
      context_.runtime.open(folder.commit->add_file(copy.to, source), storage::Opening::write_once);
  std::exchange(file.write, nullptr)(*store);
  store->sync();
}

void FileSet::publish(checkpoint::Commit::Group group) {
  for (File& file : files_) {
    if (file.write && checkpoint::Commit::group_of(file.copy->to) == group) write_file(file);
  }
  for (auto& [mount, of_mount] : commits_by_mount_) of_mount.publish(group);
}

void FileSet::remove_shadowing_files() const {
  std::set<storage::Location> kept;
  for (const File& file : files_)
    kept.insert({file.copy->to.canonical(), file.copy->from.absolute().canonical()});
  for (const File& file : files_) {
    const storage::Location& saved = file.copy->to;
    // Any other file in a step's folder is the user's.
    if (is_safe_alone(*file.copy) || format::step_of(saved.parent().name())) continue;
    auto shadowing = checkpoint::files_shadowing(saved, context_.storage());
    std::erase_if(shadowing, [&](const storage::Location& each) {
      // An index that is copied alone may lack its shards, so it replaces nothing.
      return kept.contains(each.canonical()) ||
             (!root_ &&
              (model::is_listing_name(saved.name()) || !checkpoint::replaces_model(saved, each)));
    });
    checkpoint::remove_durably(shadowing, context_.storage());
  }
}

void FileSet::commit() {
  std::map<storage::Location, std::vector<std::string>> names_by_folder;
  std::size_t count = 0;
  for (const File& file : files_) {
    if (is_safe_alone(*file.copy)) continue;
    names_by_folder[file.copy->to.parent()].push_back(file.copy->to.name());
    ++count;
  }
  std::vector<CopyMarker> markers;
  if (root_) {
    for (const auto& [folder, names] : names_by_folder)
      markers.emplace_back(folder, names, *folders_.at(folder).commit);
  }
  if (count > 1) {
    for (CopyMarker& marker : markers) marker.write();
    // Other tools know no marker, but they refuse shards that have no index.
    for (const File& file : files_) {
      if (format::is_index_name(file.copy->to.name()) && !is_safe_alone(*file.copy))
        checkpoint::remove_durably({file.copy->to}, context_.storage());
    }
  }
  publish(checkpoint::Commit::Group::data);
  publish(checkpoint::Commit::Group::listings);
  remove_shadowing_files();
  for (CopyMarker& marker : markers) marker.finish();
  for (const File& file : files_) checkpoint::report_shadowing_files(file.copy->to, context_);
}

}  // namespace headrace::tools::copy
