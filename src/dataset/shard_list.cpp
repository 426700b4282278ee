#include "dataset/shard_list.hpp"

#include <algorithm>
#include <set>

#include "dataset/shard_names.hpp"
#include "format/names.hpp"
#include "format/npy/npy.hpp"
#include "model/folder.hpp"
#include "storage/backend.hpp"
#include "storage/revisions.hpp"
#include "util/error.hpp"
#include "util/glob.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

using storage::Backend;
using storage::Location;

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Segments = std::span<const std::string_view>;

[[noreturn]] void fail_no_shards(const Location& location, std::string_view cause) {
  throw Error(ErrorKind::not_found, fmt::format("{}: {}", location.redacted(), cause), ENOENT);
}

enum class MatchKind : std::uint8_t {
  whole,
  start,  // the name is a folder under which a match may lie
};

bool matches(Segments pattern, Segments name, MatchKind kind) {
  if (name.empty()) return pattern.empty() == (kind == MatchKind::whole);
  if (pattern.empty()) return false;
  if (pattern[0] == "**") {
    return pattern.size() == 1 || matches(pattern.subspan(1), name, kind) ||
           matches(pattern, name.subspan(1), kind);
  }
  // A packed file also matches by the name of the file that it stands for.
  return (pattern[0] == name[0] || matches_glob(pattern[0], name[0]) ||
          (name.size() == 1 && matches_glob(pattern[0], format::original_name(name[0])))) &&
         matches(pattern.subspan(1), name.subspan(1), kind);
}

void add_matches(Names& files, const Location& folder, const std::string& prefix, Segments pattern,
                 Backend& storage, std::set<fs::path> above = {}) {
  const Location here = prefix.empty() ? folder : folder / prefix;
  // Stop at a symbolic link that leads back to an ancestor.
  if (std::error_code ignored; !above.insert(fs::canonical(here.path(), ignored)).second) return;
  for (const std::string& last : storage.names_if_any(here)) {
    const std::string name = prefix + last;
    if (!storage.is_folder(folder / name)) {
      if (matches(pattern, split(name, '/'), MatchKind::whole)) files.push_back(name);
    } else if (matches(pattern, split(name, '/'), MatchKind::start)) {
      add_matches(files, folder, name + '/', pattern, storage, above);
    }
  }
}

// The sorted files under `folder` that match `glob`, without hidden ones.
Names matching(const Location& folder, std::string_view glob, Backend& storage) {
  const auto pattern = split(glob, '/');
  Names files;
  // A drive is walked folder by folder, to follow links and to skip folders that cannot match.
  if (folder.is_local()) {
    add_matches(files, folder.empty() ? Location::local(".") : folder, "", pattern, storage);
    std::ranges::sort(files);
    return files;
  }
  for (storage::ListEntry& object : storage.list(folder, storage::ListDepth::recursive)) {
    if (('/' + object.name).find("/.") == std::string::npos &&
        matches(pattern, split(object.name, '/'), MatchKind::whole))
      files.push_back(std::move(object.name));
  }
  return files;
}

// A segment that exists literally matches only itself, even after a wildcard, as "data[1]" does in
// "*/data[1]/*.npy".
void prefer_literal_names(Names& files, Segments pattern) {
  for (const std::string_view segment : pattern) {
    const auto has_segment = [&](const std::string& file) {
      return std::ranges::count(split(file, '/'), segment) > 0;
    };
    if (std::ranges::any_of(files, has_segment)) std::erase_if(files, std::not_fn(has_segment));
  }
}

// A packed file beside its original would give each record twice. `files` is sorted.
void drop_packed_copies(Names& files) {
  std::erase_if(files, [all = files](const std::string& name) {
    const std::string original = format::original_name(name);
    return original != name && std::ranges::binary_search(all, original);
  });
}

// For a URL only a folder counts: an object with a wildcard in its name is found in the listing.
bool exists_literally(const Location& location, Backend& storage) {
  if (!location.is_local()) return storage.is_folder(location);
  std::error_code ignored;
  return fs::exists(fs::symlink_status(location.path(), ignored));
}

// The offset of the first segment of `location` that is a pattern, or npos. A segment that exists
// literally is not a pattern.
std::size_t start_of_pattern(const Location& location, Backend& storage) {
  const std::string& text = location.text();
  if (!location.traits().lists_folders) return std::string::npos;
  const std::size_t path = location.is_local() ? 0 : text.size() - location.url().path.size();
  std::size_t wild = text.find_first_of(glob_wildcards, path);
  // A reader may be allowed to get an object, but not to list the folders above it.
  if (wild == std::string::npos ||
      (location.is_remote() && text.find('*') == std::string::npos && storage.exists(location)))
    return std::string::npos;
  while (wild != std::string::npos) {
    const std::size_t end = text.find('/', wild);
    if (!exists_literally(Location::from_text(text.substr(0, end)), storage))
      return text.rfind('/', wild) + 1;
    wild = text.find_first_of(glob_wildcards, end);
  }
  return wild;
}

Names shards_in(const Location& folder, bool takes_raw, Backend& storage) {
  Names files = matching(folder, "*", storage);
  drop_packed_copies(files);
  Names shards = takes_raw ? model::ending_in(files, ".bin") : model::shards_among(files);
  std::ranges::copy_if(files, std::back_inserter(shards), [](const std::string& name) {
    return format::format_for_name(name) == &format::npy::npy_format;
  });
  std::ranges::sort(shards);
  if (!shards.empty()) return shards;

  std::set<fs::path> extensions;
  for (const std::string& file : files)
    extensions.insert(fs::path(format::original_name(file)).extension());
  if (takes_raw && extensions.size() == 1) return files;
  if (files.empty()) fail_no_shards(folder, "holds no file; name those of its folders with a glob");
  fail_no_shards(
      folder,
      fmt::format("holds no {} file, but {}; name the shards with a glob{}",
                  takes_raw ? ".bin or .npy" : format::format_extensions(), format_names(files),
                  takes_raw ? "" : ", and give dtype and record_shape for raw ones"));
}

// On a server, a trailing slash always means a folder, and an object hides a folder of its name.
bool names_folder(const Location& location, Backend& storage) {
  if (!location.is_remote()) return storage.is_folder(location);
  return location.name().empty() || (!storage.exists(location) && storage.is_folder(location));
}

// Megatron names a corpus by the common prefix of its .bin and .idx files.
Location megatron_tokens_or(const Location& file, Backend& storage) {
  const std::string name(file.name());
  const bool is_index = name.ends_with(".idx");
  if (!is_index && storage.exists(file)) return file;
  const std::string prefix = name.substr(0, name.size() - (is_index ? 4 : 0));
  const Location tokens = file.parent() / (prefix + ".bin");
  return storage.exists(file.parent() / (prefix + ".idx")) && storage.exists(tokens) ? tokens
                                                                                     : file;
}

Location packed_if_absent(const Location& file, Backend& storage) {
  if (storage.exists(file)) return file;
  const Location packed = file.parent() / format::packed_name(std::string(file.name()));
  return storage.exists(packed) ? packed : file;
}

std::vector<Location> expand(const Location& given, bool takes_raw, Backend& storage) {
  Location folder = storage.resolve(given);
  Names names;
  std::string glob = "*";
  if (const std::size_t start = start_of_pattern(folder, storage); start != std::string::npos) {
    glob = folder.text().substr(start);
    folder = Location::from_text(folder.text().substr(0, start));
    names = matching(folder, glob, storage);
    prefer_literal_names(names, split(glob, '/'));
    drop_packed_copies(names);
    if (names.empty()) fail_no_shards(given, "the glob matches no file");
  } else if (names_folder(folder, storage)) {
    names = shards_in(folder, takes_raw, storage);
  } else if (format::is_safetensors_name(folder.name())) {
    return {packed_if_absent(folder, storage)};
  } else {
    return {takes_raw ? megatron_tokens_or(folder, storage) : folder};
  }
  check_one_split(given.redacted(), names);
  check_no_gaps(given.redacted(), names, [pattern = split(glob, '/')](const std::string& name) {
    return matches(pattern, split(name, '/'), MatchKind::whole);
  });
  std::vector<Location> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back(folder / name);
  return files;
}

}  // namespace

ShardList list_shards(const Source& source, bool takes_raw, Backend& storage) {
  const auto& paths = source.paths();
  if (paths.empty()) fail(ErrorKind::argument, "the shards are an empty list of files");
  std::vector<std::vector<Location>> found(paths.size());
  std::vector<Location> sources;
  std::ranges::transform(paths, std::back_inserter(sources), Location::parse);
  sources = storage::resolve_together(std::move(sources), storage);
  storage::for_each_file(sources[0].is_remote(), paths.size(),
                         [&](std::size_t i) { found[i] = expand(sources[i], takes_raw, storage); });
  ShardList all;
  for (auto& files : found) {
    std::ranges::move(files, std::back_inserter(all.files));
    all.source_ends.push_back(all.files.size());
  }
  if (all.files.size() > 1) model::refuse_unfinished_copies(all.files, storage);
  return all;
}

}  // namespace headrace::dataset
