#include "checkpoint/commit.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "format/names.hpp"
#include "format/shard_index.hpp"
#include "model/folder.hpp"
#include "storage/local/file_system.hpp"
#include "util/cancel.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;

// No save runs for this long, so an older shard that nothing names has been abandoned.
constexpr double orphan_seconds = 24 * 60 * 60;

// The name of a shard's file on another drive. It depends on where the shard's folder is, so that a
// copy of a run never removes the original's files.
std::string name_on_drive(const storage::Location& shard) {
  const std::string folder = shard.parent().canonical().text();
  return fmt::format("{:08x}-{}.shard", crc32c(std::as_bytes(std::span(folder))),
                     fs::path(format::plain_name(shard.text())).stem().string());
}

// Whether a write that failed with this error is known to have had no effect.
bool was_refused(const Error& error) {
  return error.cause() == ErrorCause::denied || error.cause() == ErrorCause::already_exists ||
         error.kind() == ErrorKind::argument;
}

}  // namespace

Commit::Commit(const storage::Location& folder, std::string_view subject,
               const WriteContext& context)
    : context_(context),
      replaced_(context.storage()),
      transaction_(context.storage().begin_commit(
          folder,
          {std::string(subject), [this](const fs::path& target) { return replaced_.find(target); },
           [&context](const Reason& reason) { context.report_builder.fallback(reason); }})) {}

Commit::Group Commit::group_of(const storage::Location& target) {
  return model::is_listing_name(target.name()) ? Group::listings : Group::data;
}

void Commit::record_own(const storage::Location& target) {
  if (is_exclusive()) return;
  own_.insert(target);
  removable_.insert(target);
}

storage::Location Commit::add_file(const storage::Location& target,
                                   const std::optional<Permissions>& source) {
  storage::Location written = transaction_->new_file(target, source);
  add_written_file(written, target);
  return written;
}

void Commit::add_written_file(const storage::Location& written, const storage::Location& target) {
  record_own(target);
  unpublished_.push_back({written, target});
}

storage::Location Commit::add_file_on_drive(const storage::Location& target,
                                            const fs::path& drive) {
  const std::optional<Permissions> permissions = replaced_.find(target.path());
  storage::local::make_folders(drive);
  const fs::path file = drive / name_on_drive(target);
  // The link is durable before the file exists, since a sweep finds the file only by its link.
  if (::symlink(file.c_str(), target.path().c_str()) != 0)
    throw system_failure(target.text(), "make a link", errno);
  storage().sync_folder(target.parent());
  if (permissions)
    storage::local::create_file(file, S_IRUSR | S_IWUSR);  // private until it is published
  unpublished_.push_back({storage::Location::local(file), target, true, permissions});
  return unpublished_.back().written;
}

void Commit::write_marker(const storage::Location& target) {
  record_own(target);
  storage().create_empty(target);
}

void Commit::write_text(const storage::Location& target, std::string_view text,
                        storage::Transaction::IfExists if_exists) {
  format::check_listing_size(text.size());
  // A request that got no answer may still take effect, and would then name this Commit's files.
  const auto keep_own_files = [&] {
    for (const storage::Location& file : own_) removable_.erase(file);
  };
  try {
    transaction_->commit(target, text, if_exists);
  } catch (const Error& error) {
    if (!was_refused(error)) keep_own_files();
    throw;
  } catch (...) {
    keep_own_files();
    throw;
  }
}

std::set<storage::Location> Commit::place(Group group) {
  const auto is_in_group = [&](const File& file) { return group_of(file.target) == group; };
  std::set<storage::Location> folders;
  for (const File& file : unpublished_) {
    if (!is_in_group(file)) continue;
    if (file.is_on_other_drive) {
      if (file.permissions) set_permissions(file.written.path(), *file.permissions);
      storage().sync_folder(file.written.parent());
    } else {
      transaction_->place(file.written, file.target);
      folders.insert(file.target.parent());
    }
  }
  std::erase_if(unpublished_, is_in_group);
  return folders;
}

void Commit::publish(Group group) {
  for (const storage::Location& folder : place(group)) storage().sync_folder(folder);
}

void Commit::publish_with_listing(const storage::Location& listing, std::string_view text,
                                  storage::Transaction::IfExists if_exists) {
  place(Group::data);
  write_text(listing, text, if_exists);  // syncs the folder before the listing appears
}

void Commit::run_between_sweeps(const std::function<void()>& sweeper,
                                const std::function<void()>& work) {
  const auto try_sweep = [&] {
    try {
      transaction_->set_unfinished(true);
      sweeper();
      transaction_->set_unfinished(false);
    } catch (const Error& error) {
      context_.report_builder.fallback({"sweep_failed",
                                        fmt::format("Old files were left: {}.", error.what()),
                                        "The next save tries again."});
    }
  };
  try_sweep();
  try {
    work();
  } catch (...) {
    const auto scope = CancelScope::for_cleanup();
    try_sweep();
    throw;
  }
  try_sweep();
}

FileNames Commit::find_dead(const SweepPlan& plan) {
  FileNames unlisted = plan.candidates;
  for (const std::string& name : plan.live) {
    if (unlisted.erase(name) > 0 && !is_exclusive()) removable_.insert(plan.folder / name);
  }
  if (is_exclusive()) return unlisted;
  FileNames dead;
  for (const std::string& name : unlisted) {
    if (removable_.contains(plan.folder / name)) dead.insert(name);
  }
  if (dead.size() == unlisted.size()) return dead;
  for (const auto& [name, age] : storage().list(plan.folder, storage::ListDepth::children)) {
    if (age > orphan_seconds && unlisted.contains(name)) dead.insert(name);
  }
  return dead;
}

void Commit::sweep(const SweepPlan& plan) {
  FileNames dead = find_dead(plan);
  if (plan.must_stay) std::erase_if(dead, plan.must_stay);
  FileNames markers;
  for (const auto& [marker, guarded] : plan.markers) {
    if (std::ranges::includes(dead, guarded)) markers.insert(marker);
  }
  std::erase_if(dead, [&](const std::string& name) { return plan.markers.contains(name); });
  if (plan.were_listed) return remove(plan.folder, dead, markers);
  for (const std::string& name : dead) remove_shard(plan.folder / name);
}

// Each sync keeps a loss of power from undoing one removal but not the next: a listing must not
// come back without its shards, nor a shard without its marker.
void Commit::remove(const storage::Location& folder, const FileNames& shards,
                    const FileNames& markers) const {
  if (!shards.empty()) storage().sync_folder(folder);
  for (const std::string& name : shards) remove_shard(folder / name);
  if (!markers.empty()) storage().sync_folder(folder);
  for (const std::string& name : markers) storage().remove(folder / name);
}

void Commit::remove_shard(const storage::Location& shard) const {
  std::error_code ignored;
  const fs::path linked =
      model::is_link(shard) ? fs::read_symlink(shard.path(), ignored) : fs::path();
  if (!linked.empty() && linked.filename() == name_on_drive(shard) &&
      storage::local::path_exists(linked.parent_path())) {
    // The removal must be durable, since nothing would find the file once the link has gone.
    storage::local::remove_file(linked);
    storage::local::sync_folder(linked.parent_path());
  }
  storage().remove(shard);
}

}  // namespace headrace::checkpoint
