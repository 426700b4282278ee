#include "copy_marker.hpp"

#include <algorithm>

#include "durable.hpp"
#include "entry_files.hpp"
#include "folder.hpp"
#include "objects.hpp"
#include "shard.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view first_line =
    "Headrace has not finished writing these files, so each may be old, new or absent:";

}  // namespace

CopyMarker::CopyMarker(const fs::path& folder, const std::vector<std::string>& names, Draft& draft,
                       const Runtime& runtime)
    : path_(inside(folder, copy_marker_name)), draft_(&draft), runtime_(&runtime) {
  for (const std::string& name : names) own_lines_.insert(printable(name));
  const auto earlier = open_if_any(path_, runtime);
  exists_ = earlier != nullptr;
  if (!exists_ || std::ranges::find_first_of(names, entry_names) != names.end()) return;
  const std::string text = read_listing(*earlier);
  for (const std::string_view line : split(text, '\n')) {
    if (!line.empty() && line != first_line && !own_lines_.contains(std::string(line)))
      earlier_lines_.emplace(line);
  }
}

void CopyMarker::write() {
  own_lines_.insert(earlier_lines_.begin(), earlier_lines_.end());
  write_listing(own_lines_);
}

void CopyMarker::finish() {
  if (!earlier_lines_.empty()) return write_listing(earlier_lines_);
  if (exists_) retire({path_}, *runtime_);
}

void CopyMarker::write_listing(const std::set<std::string>& lines) {
  std::string text = std::string(first_line) + '\n';
  for (const std::string& line : lines) text += line + '\n';
  draft_->commit(path_, text);
  exists_ = true;
}

void remove_copy_marker(const fs::path& folder, const Runtime& runtime) {
  const fs::path marker = inside(folder, copy_marker_name);
  if (is_taken(marker, runtime)) retire({marker}, runtime);
}

}  // namespace headrace
