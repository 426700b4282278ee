// FileSet: the files of a copy that replace a folder's old files together.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "checkpoint/commit.hpp"
#include "tools/copy/copy_plan.hpp"

namespace headrace::tools::copy {

/// On a drive, every file is written before any is published. In a bucket, uploading a file
/// publishes it, so most uploads wait for `commit`. While several files are being published, their
/// folders hold a copy marker, which makes loaders refuse those folders.
class FileSet {
 public:
  /// Writes a file's contents into a new store, which the set then syncs.
  using Write = std::function<void(storage::Store& out)>;

  /// `root` is the destination folder of the whole copy, and is unset for the copy of one file.
  /// `context` must outlive the set.
  FileSet(std::optional<storage::Location> root, const checkpoint::WriteContext& context)
      : root_(std::move(root)), context_(context) {}

  /// `copy` must outlive the set. `write` is called either now or by `commit`.
  void add(const FileCopy& copy, Write write);
  void commit();

 private:
  struct File {
    const FileCopy* copy;
    Write write;  ///< Empty once it has been called.
  };
  struct Folder {
    checkpoint::Commit* commit = nullptr;
    mode_t widest_mode = 0;
  };

  const Folder& prepare_folder(const FileCopy& copy);
  checkpoint::Commit& commit_for(const storage::Location& folder, std::string_view subject);
  void write_file(File& file);
  void publish(checkpoint::Commit::Group group);
  void remove_shadowing_files() const;

  const std::optional<storage::Location> root_;
  const checkpoint::WriteContext& context_;
  /// A file can be renamed only within its mount, so each mount has a Commit.
  std::map<std::pair<std::uint64_t, std::uint64_t>, checkpoint::Commit> commits_by_mount_;
  std::map<storage::Location, Folder> folders_;
  std::vector<File> files_;
};

}  // namespace headrace::tools::copy
