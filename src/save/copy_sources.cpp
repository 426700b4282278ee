#include "copy_sources.hpp"

#include <algorithm>

#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "names.hpp"
#include "objects.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using LeavesOut = std::function<bool(const fs::path& subfolder)>;

// A link to a file stands for the file, as in a model cache. A link to a folder could be a loop.
void add_files_below(const fs::path& top, const fs::path& subfolder, const LeavesOut& leaves_out,
                     Names& names) {
  std::error_code error;
  for (fs::directory_iterator entry(top / subfolder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    std::error_code ignored;
    const fs::path name = subfolder / entry->path().filename();
    const bool is_file = !entry->is_directory(ignored);
    if (name.filename().native().starts_with(".headrace-") || (!is_file && leaves_out(name)))
      continue;
    if (is_file) {
      names.push_back(name);
    } else if (entry->is_symlink(ignored)) {
      fail(ErrorKind::argument, "{}: is a link to a folder; copy that by itself",
           entry->path().string());
    } else {
      add_files_below(top, name, leaves_out, names);
    }
  }
  // A run may drop a step at any time.
  if (error && (subfolder.empty() || error.value() != ENOENT))
    throw system_failure((top / subfolder).string(), "list the folder", error.value());
}

}  // namespace

void check_confined(const std::string& name, const fs::path& source) {
  const fs::path path(name);
  if (name.find('\0') == std::string::npos && path.is_relative() &&
      path == path.lexically_normal() && *path.begin() != ".." && name != ".") {
    return;
  }
  fail(ErrorKind::format, "{}: holds {}, which is no name for a file in a folder", shown(source),
       quote(name));
}

std::vector<std::string> names_to_copy(const fs::path& folder, const fs::path& destination,
                                       HiddenFolders hidden, const Runtime& runtime) {
  const fs::path output = real_path(destination).lexically_relative(real_path(anchored(folder)));
  const auto leaves_out = [&](const fs::path& subfolder) {
    fs::path above;
    return std::ranges::any_of(subfolder, [&](const fs::path& part) {
      above /= part;
      return above == output || (hidden == HiddenFolders::left_out && part.native()[0] == '.');
    });
  };
  Names names;
  if (is_url(folder)) {
    for (ListedObject& object : objects_in(folder, ObjectSpace::Reach::all, runtime)) {
      check_confined(object.name, folder);
      if (!leaves_out(fs::path(object.name).parent_path())) names.push_back(std::move(object.name));
    }
  } else {
    add_files_below(folder, "", leaves_out, names);
  }
  if (names.empty()) throw Error(ErrorKind::not_found, shown(folder) + ": holds no file", ENOENT);
  for (const std::string& name : names) {
    if (file_name_of(name) == copy_marker_name)
      fail_unfinished_copy(parent_of(inside(folder, name)));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace headrace
