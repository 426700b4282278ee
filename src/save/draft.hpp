#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "permissions.hpp"
#include "writer.hpp"

namespace headrace {

/// The replacing of one thing in a folder, so that no reader sees a part of it.
///
/// On a drive, savers of one subject take turns, in any processes, and write in a hidden place that
/// each clears. In a bucket there are no turns and no renaming, but an object appears only whole.
class Draft {
 public:
  using Names = std::set<std::string>;

  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  virtual ~Draft() = default;

  /// Where to write what is to be at `path`. The file gets the permissions of what it replaces.
  std::filesystem::path new_file(const std::filesystem::path& path) { return new_copy(path, {}); }
  /// The same for the copy of a file, which admits no user whom `source` keeps out.
  virtual std::filesystem::path new_copy(const std::filesystem::path& path,
                                         const std::optional<Permissions>& source) = 0;
  /// Puts it there, once it is synced. That is durable only after `sync_folder`.
  virtual void place(const std::filesystem::path& written, const std::filesystem::path& path) = 0;
  /// Makes the names beside `path` durable, and then replaces it with this text, durably.
  virtual void commit(const std::filesystem::path& path, std::string_view text) = 0;
  /// As `commit`, for a `path` that was absent earlier in this draft. On a drive the lock keeps it
  /// absent. In a bucket, the commit fails with EEXIST if another saver has made it since.
  virtual void commit_new(const std::filesystem::path& path, std::string_view text) {
    commit(path, text);
  }

  /// For a sweep: which of a folder's shards may go, when only those in `live` are named by an
  /// index or a manifest.
  virtual Names sift(const std::filesystem::path& folder, Names shards, const Names& live) = 0;
  /// Sweeps before the work, to make room, and after it, whether it has failed or not. A sweep that
  /// fails is only reported.
  void between_sweeps(const std::function<void()>& sweep, const std::function<void()>& work);

 protected:
  explicit Draft(const WriteContext& context) : context_(context) {}

  static void write_text(Store& store, std::string_view text);

  const WriteContext& context_;
  bool is_swept_ = true;
};

/// Waits for its turn. The context must outlive the draft.
std::unique_ptr<Draft> begin_draft(const std::filesystem::path& folder, std::string_view subject,
                                   const WriteContext& context);

/// The two kinds of it.
std::unique_ptr<Draft> begin_folder_draft(const std::filesystem::path& folder,
                                          std::string_view subject, const WriteContext& context);
std::unique_ptr<Draft> begin_bucket_draft(const WriteContext& context);

/// Whether one is held on a drive, or was left by a saver that was killed or could not sweep.
bool is_draft_begun(const std::filesystem::path& folder, std::string_view subject);

}  // namespace headrace
