#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "draft.hpp"
#include "errands.hpp"

namespace headrace {

/// Files that replace a folder's old files together.
///
/// On a drive, every file is written into a draft before any is renamed into place. A bucket has no
/// renaming, so there the upload itself puts a file in place. While several files are being put in
/// place, their folders hold an unfinished-copy marker, which makes loaders refuse those folders.
class FileSet {
 public:
  using Fill = std::function<void(Store& out)>;

  /// `root` is the destination folder of the whole copy, and is unset for the copy of one file.
  /// `context` must outlive the set.
  FileSet(std::optional<std::filesystem::path> root, const WriteContext& context)
      : root_(std::move(root)), context_(context) {}

  /// `errand` must outlive the set. `fill` is called either now or by `commit`.
  void add(const FileErrand& errand, Fill fill);
  void commit();

 private:
  struct File {
    const FileErrand* errand;
    Fill fill;
    Draft* draft = nullptr;
    std::filesystem::path written;  ///< Empty until the file has been filled.
  };
  struct Folder {
    Draft* draft = nullptr;
    mode_t widest_mode = 0;
  };

  const Folder& prepare_folder(const FileErrand& errand);
  Draft& draft_for(const std::filesystem::path& folder, std::string_view subject);
  void write(File& file);
  void place(const std::function<bool(const FileErrand&)>& is_chosen);
  void retire_shadowing_files() const;

  const std::optional<std::filesystem::path> root_;
  const WriteContext& context_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::unique_ptr<Draft>> drafts_by_mount_;
  std::map<std::filesystem::path, Folder> folders_;
  std::vector<File> files_;
};

}  // namespace headrace
