// Commit: replacing files in a folder, so that a reader or a crash sees all old files or all new.
//
// A sharded save takes these steps, whose syncs docs/formats.md gives under "Commits":
//   1. Add each file, and write it where the Commit says. No reader takes it yet.
//   2. Publish the data files, and then the listing: the shard index or manifest that names them.
//   3. Remove the files that a load would take instead of the new listing (entry_files.hpp).
//   4. Sweep: remove the shards that no listing names. A sweep also runs before step 1.
// A save of one file has no listing and no sweep.
// The Backend's Transaction hides the difference between a drive, which has a lock and renames
// files, and a bucket, where an object is written under its final name and appears only whole.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_permissions.hpp"
#include "checkpoint/writer.hpp"
#include "storage/backend.hpp"

namespace headrace::checkpoint {

using FileNames = std::set<std::string>;

/// What one folder holds that a sweep may remove.
struct SweepPlan {
  storage::Location folder;
  /// Files that count only while a listing names them.
  FileNames candidates;
  /// The candidates that a listing names, or may name. They stay.
  FileNames live;
  /// Marker files, which are removed after the shards. Each is removed only if all the candidates
  /// in its set are. A marker may be a candidate itself.
  std::map<std::string, FileNames> markers;
  /// If set, it is asked about each candidate that would be removed, and can keep it.
  std::function<bool(const std::string& name)> must_stay;
  /// False if no listing has ever named the candidates, so that removing them needs no sync first.
  /// There must then be no markers.
  bool were_listed = true;
};

/// Not thread-safe. On a drive, the destructor removes the files that were not published.
class Commit {
 public:
  /// The two groups in which added files are published. A file's name decides its group.
  enum class Group : std::uint8_t { data, listings };

  /// On a drive, waits until no other Commit, in any process, has this folder and subject. The
  /// folder must exist, and the context must outlive the Commit.
  Commit(const storage::Location& folder, std::string_view subject, const WriteContext& context);
  Commit(const Commit&) = delete;
  Commit& operator=(const Commit&) = delete;

  /// Whether a lock keeps other Commits of this subject out.
  bool is_exclusive() const { return transaction_->is_exclusive(); }
  storage::Backend& storage() const { return context_.storage(); }
  static Group group_of(const storage::Location& target);

  /// Returns where to write and sync the file that is to become `target`. The file gets the
  /// permissions of what it replaces. A copy also admits no user whom its `source` keeps out.
  storage::Location add_file(const storage::Location& target,
                             const std::optional<Permissions>& source = {});
  /// Like `add_file`, but the file lies in the folder `drive`, and `target` is a link to it.
  /// Both must be local.
  storage::Location add_file_on_drive(const storage::Location& target,
                                      const std::filesystem::path& drive);
  /// Adds a file that another process has written and synced. In a bucket, it must be `target`.
  void add_written_file(const storage::Location& written, const storage::Location& target);

  /// These two write a small file at once and durably, without publishing the added files.
  void write_marker(const storage::Location& target);
  void write_text(
      const storage::Location& target, std::string_view text,
      storage::Transaction::IfExists if_exists = storage::Transaction::IfExists::replace);

  /// Publishes the added files of one group, durably.
  void publish(Group group);
  /// Publishes the added data files, and then `text` as their listing, durably. All must be in one
  /// folder.
  void publish_with_listing(
      const storage::Location& listing, std::string_view text,
      storage::Transaction::IfExists if_exists = storage::Transaction::IfExists::replace);

  /// Calls `sweeper` before `work`, to make room, and again after it, even if `work` throws. If
  /// `sweeper` throws an Error, that only goes into the report.
  void run_between_sweeps(const std::function<void()>& sweeper, const std::function<void()>& work);
  /// Removes the candidates that are not live. Without a lock, a candidate may belong to a save
  /// that is running elsewhere. It is then removed only if it was live in an earlier sweep of this
  /// Commit, was added to this Commit, or is a day old.
  void sweep(const SweepPlan& plan);
  /// Removes shards, with the files on other drives that they link to, and then markers.
  void remove(const storage::Location& folder, const FileNames& shards,
              const FileNames& markers) const;

 private:
  struct File {
    storage::Location written;
    storage::Location target;
    bool is_on_other_drive = false;
    std::optional<Permissions> permissions;  // for a file on another drive
  };

  void record_own(const storage::Location& target);
  /// Gives the group's files their names, and returns the folders that need a sync.
  std::set<storage::Location> place(Group group);
  FileNames find_dead(const SweepPlan& plan);
  void remove_shard(const storage::Location& shard) const;

  const WriteContext& context_;
  ReplacedPermissions replaced_;
  const std::unique_ptr<storage::Transaction> transaction_;
  std::vector<File> unpublished_;
  // The next two are used only without a lock. No listing that is still to be committed names a
  // removable file: it was either live earlier, or is one of this Commit's own.
  std::set<storage::Location> own_;
  std::set<storage::Location> removable_;
};

}  // namespace headrace::checkpoint
