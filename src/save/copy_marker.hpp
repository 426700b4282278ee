#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "draft.hpp"

namespace headrace {

/// The unfinished-copy marker of one folder. The marker is a text file that lists the files which
/// a copy is replacing. Loaders refuse a folder that holds one.
class CopyMarker {
 public:
  /// Reads the marker that an interrupted copy may have left. `names` are the files that this copy
  /// writes. `draft` and `runtime` must outlive the marker.
  CopyMarker(const std::filesystem::path& folder, const std::vector<std::string>& names,
             Draft& draft, const Runtime& runtime);

  /// Call it before any of the files is put in place.
  void write();
  /// Call it once all the files are in place. The marker stays if it lists files of an earlier copy
  /// that this copy has neither replaced nor superseded with an entry file.
  void finish();

 private:
  void write_listing(const std::set<std::string>& lines);

  std::filesystem::path path_;
  Draft* draft_;
  const Runtime* runtime_;
  std::set<std::string> own_lines_;
  std::set<std::string> earlier_lines_;
  bool exists_ = false;
};

/// Removes the folder's marker, if any. Call it when a save has given the folder a new entry file.
void remove_copy_marker(const std::filesystem::path& folder, const Runtime& runtime);

}  // namespace headrace
