#include "shard_list.hpp"

#include <algorithm>
#include <set>

#include "fail.hpp"
#include "folder.hpp"
#include "headrace/detail/glob.hpp"
#include "objects.hpp"
#include "shard_names.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Parts = std::span<const std::string_view>;

[[noreturn]] void fail_none(const fs::path& location, std::string_view cause) {
  throw Error(ErrorKind::not_found, fmt::format("{}: {}", shown(location), cause), ENOENT);
}

enum class Fit : std::uint8_t {
  whole,
  start,  // of a longer name that could match
};

bool matches(Parts pattern, Parts name, Fit fit) {
  if (name.empty()) return pattern.empty() == (fit == Fit::whole);
  if (pattern.empty()) return false;
  if (pattern[0] == "**") {
    return pattern.size() == 1 || matches(pattern.subspan(1), name, fit) ||
           matches(pattern, name.subspan(1), fit);
  }
  return (pattern[0] == name[0] || matches_glob(pattern[0], name[0])) &&
         matches(pattern.subspan(1), name.subspan(1), fit);
}

void add_matches(Names& files, const fs::path& folder, const std::string& prefix, Parts pattern,
                 const Runtime& runtime, std::set<fs::path> above = {}) {
  const fs::path here = prefix.empty() ? folder : folder / prefix;
  // A link may lead back up.
  if (std::error_code ignored; !above.insert(fs::canonical(here, ignored)).second) return;
  for (const std::string& last : names_if_any(here)) {
    const std::string name = prefix + last;
    if (!is_folder(folder / name, runtime)) {
      if (matches(pattern, split(name, '/'), Fit::whole)) files.push_back(name);
    } else if (matches(pattern, split(name, '/'), Fit::start)) {
      add_matches(files, folder, name + '/', pattern, runtime, above);
    }
  }
}

// Hidden files are left out.
Names matching(const fs::path& folder, std::string_view glob, const Runtime& runtime) {
  const auto pattern = split(glob, '/');
  Names files;
  if (!is_url(folder)) {
    add_matches(files, folder.empty() ? "." : folder, "", pattern, runtime);
    std::ranges::sort(files);
    return files;
  }
  for (ListedObject& object : objects_in(folder, ObjectSpace::Reach::all, runtime)) {
    if (('/' + object.name).find("/.") == std::string::npos &&
        matches(pattern, split(object.name, '/'), Fit::whole))
      files.push_back(std::move(object.name));
  }
  return files;
}

// After a wildcard too, as in "*/data[1]/*.npy", a name that exists stands only for itself.
void prefer_literal_names(Names& files, Parts pattern) {
  for (const std::string_view part : pattern) {
    const auto has_part = [&](const std::string& file) {
      return std::ranges::count(split(file, '/'), part) > 0;
    };
    if (std::ranges::any_of(files, has_part)) std::erase_if(files, std::not_fn(has_part));
  }
}

// An object whose name has a star is found later, in the listing.
bool exists_literally(const fs::path& location, const Runtime& runtime) {
  if (is_url(location)) return is_folder(location, runtime);
  std::error_code ignored;
  return fs::exists(fs::symlink_status(location, ignored));
}

// Where the part of a location begins that is a pattern. A name that exists stands for itself.
std::size_t start_of_pattern(const fs::path& location, const Runtime& runtime) {
  const std::string& text = location.native();
  if (is_url(location) && Url(text).is_http()) return std::string::npos;
  const std::size_t path = is_url(location) ? text.find('/', text.find("://") + 3) : 0;
  std::size_t wild = text.find_first_of(glob_wildcards, path);
  // A reader may be allowed to get an object, but not to list the folders above it.
  if (wild == std::string::npos ||
      (is_url(location) && text.find('*') == std::string::npos && is_object(location, runtime)))
    return std::string::npos;
  while (wild != std::string::npos) {
    const std::size_t end = text.find('/', wild);
    if (!exists_literally(text.substr(0, end), runtime)) return text.rfind('/', wild) + 1;
    wild = text.find_first_of(glob_wildcards, end);
  }
  return wild;
}

Names shards_in(const fs::path& folder, bool takes_raw, const Runtime& runtime) {
  Names files = matching(folder, "*", runtime);
  Names shards = takes_raw ? ending_in(files, ".bin") : shards_among(files);
  std::ranges::copy(ending_in(files, ".npy"), std::back_inserter(shards));
  std::ranges::sort(shards);
  if (!shards.empty()) return shards;

  std::set<fs::path> endings;
  for (const std::string& file : files) endings.insert(fs::path(file).extension());
  if (takes_raw && endings.size() == 1) return files;
  if (files.empty()) fail_none(folder, "holds no file; name those of its folders with a glob");
  fail_none(folder, fmt::format("holds no {} file, but {}; name the shards with a glob{}",
                                takes_raw ? ".bin or .npy" : ".npy, .safetensors or .hrpack",
                                format_names(files),
                                takes_raw ? "" : ", and give dtype and record_shape for raw ones"));
}

std::vector<fs::path> expand(const fs::path& given, bool takes_raw, const Runtime& runtime) {
  fs::path folder = pinned(given, runtime);
  Names names;
  std::string glob = "*";
  if (const std::size_t start = start_of_pattern(folder, runtime); start != std::string::npos) {
    glob = folder.native().substr(start);
    folder = folder.native().substr(0, start);
    names = matching(folder, glob, runtime);
    prefer_literal_names(names, split(glob, '/'));
    if (names.empty()) fail_none(given, "the glob matches no file");
  } else if (is_url(folder) ? file_name_of(folder).empty() ||
                                  (!is_object(folder, runtime) && is_folder(folder, runtime))
                            : is_folder(folder, runtime)) {
    names = shards_in(folder, takes_raw, runtime);
  } else {
    return {folder};
  }
  check_one_split(shown(given), names);
  check_no_gaps(shown(given), names, [pattern = split(glob, '/')](const std::string& name) {
    return matches(pattern, split(name, '/'), Fit::whole);
  });
  std::vector<fs::path> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back(inside(folder, name));
  return files;
}

}  // namespace

std::vector<fs::path> list_shards(const Source& source, bool takes_raw, const Runtime& runtime) {
  const auto& paths = source.paths();
  if (paths.empty()) fail(ErrorKind::argument, "the shards are an empty list of files");
  std::vector<std::vector<fs::path>> found(paths.size());
  for_each_file(is_url(paths[0]), paths.size(),
                [&](std::size_t i) { found[i] = expand(paths[i], takes_raw, runtime); });
  std::vector<fs::path> all;
  for (auto& files : found) std::ranges::move(files, std::back_inserter(all));
  if (all.size() > 1) refuse_unfinished_copies(all, runtime);
  return all;
}

}  // namespace headrace
