#include "folder.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <set>

#include "fail.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "system.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// With no index, names such as "model-00001-of-00003.safetensors" still show what is missing.
void check_numbered_shards(const fs::path& folder, Names shards) {
  constexpr std::size_t digits = 5;
  for (std::string& shard : shards) shard.resize(plain_name(shard).size());
  std::ranges::sort(shards);
  std::set<std::string> checked;
  for (const std::string& shard : shards) {
    const std::size_t of = shard.rfind("-of-");
    if (of == std::string::npos || of <= digits || shard[of - digits - 1] != '-') continue;
    const std::string stem = shard.substr(0, of - digits);
    const std::string tail = shard.substr(of);
    unsigned total = 0;
    std::from_chars(tail.data() + 4, tail.data() + tail.size(), total);
    if (!checked.insert(stem + tail).second) continue;
    const auto numbered = [&](unsigned number) {
      return fmt::format("{}{:05}{}", stem, number, tail);
    };
    // Some models count from zero.
    const unsigned first = std::ranges::binary_search(shards, numbered(0)) ? 0 : 1;
    for (unsigned i = 0; i < total; ++i) {
      if (std::ranges::binary_search(shards, numbered(first + i))) continue;
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: the shard {} is missing; download it", shown(folder),
                              quote(numbered(first + i))),
                  ENOENT);
    }
  }
}

bool is_uncommitted(const fs::path& folder, std::string_view name) {
  std::error_code ignored;
  return has_generation(name) ||
         (is_rank_shard_name(plain_name(name)) && fs::exists(folder / ranks_folder_name, ignored));
}

[[noreturn]] void fail_no_model(const fs::path& folder, const Names& names) {
  std::string hint;
  for (const auto* ending : {".bin", ".pt", ".pth", ".ckpt", ".gguf"}) {
    if (const Names others = ending_in(names, ending); !others.empty()) {
      hint = fmt::format(", only {}; convert pickle or GGUF files to safetensors first",
                         format_names(others));
    }
  }
  std::string cause = "holds no safetensors file" + hint;
  if (!shards_among(names).empty()) {
    cause = "holds shards with no index or manifest: a save did not finish, or a copy left it out";
  } else if (!ending_in(names, ".distcp").empty()) {
    cause = "holds PyTorch's own distributed format, which needs PyTorch's own reader";
  } else if (std::ranges::any_of(names, [](auto& name) { return step_of(name).has_value(); })) {
    cause = "holds the steps of a run; give the folder of one";
  }
  throw Error(ErrorKind::not_found, fmt::format("{}: {}", shown(folder), cause), ENOENT);
}

}  // namespace

void fail_unfinished_copy(const fs::path& folder) {
  fail(ErrorKind::format,
       "{}: a copy into this folder has not finished, so it may mix old and new files; run the cp, "
       "pack or unpack again ({} lists the files)",
       shown(folder), copy_marker_name);
}

void refuse_unfinished_copies(std::span<const fs::path> files, const Runtime& runtime) {
  std::set<fs::path> folders;
  for (const fs::path& file : files) {
    if (!is_url(file) || Url(file.native()).scheme == "s3") folders.insert(parent_of(file));
  }
  for (const fs::path& folder : folders) {
    if (open_if_any(inside(folder, copy_marker_name), runtime))
      fail_unfinished_copy(folder.empty() ? "." : folder);
  }
}

Names ending_in(Names names, std::string_view ending) {
  std::erase_if(names,
                [&](const std::string& name) { return !lower_case(name).ends_with(ending); });
  return names;
}

Names shards_among(const Names& names) {
  Names shards;
  for (const std::string& name : names) {
    const std::string original = original_name(name);
    if (original == name ? is_safetensors_name(name) : !std::ranges::binary_search(names, original))
      shards.push_back(name);
  }
  return shards;
}

Names names_in(const fs::path& folder) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::string name = entry->path().filename().string();
    if (!name.starts_with('.')) names.push_back(std::move(name));
  }
  if (error) throw system_failure(folder.string(), "list the folder", error.value());
  std::ranges::sort(names);
  return names;
}

Names names_if_any(const fs::path& folder) {
  try {
    return names_in(folder);
  } catch (const Error& error) {
    if (error.system_error() != ENOENT && error.system_error() != ENOTDIR) throw;
    return {};
  }
}

Names names_if_any(const fs::path& folder, const Runtime& runtime) {
  if (!is_url(folder)) return names_if_any(folder);
  Names names;
  for (ListedObject& object : objects_in(folder, ObjectSpace::Reach::children, runtime)) {
    names.push_back(std::move(object.name));
  }
  return names;
}

fs::path cached_snapshot(const fs::path& repository) {
  const fs::path snapshots = repository / "snapshots";
  const Names revisions = names_in(snapshots);
  const std::string main(trim(read_small_file(repository / "refs/main").value_or("")));
  if (std::ranges::binary_search(revisions, main)) return snapshots / main;
  if (revisions.size() == 1) return snapshots / revisions[0];
  fail(ErrorKind::argument,
       "{}: has {} snapshots, and refs/main names none of them; give one's folder",
       repository.string(), revisions.size());
}

std::vector<fs::path> model_files_in(const fs::path& folder, const Runtime& runtime) {
  const Names names = is_url(folder) ? discover_names(folder, runtime) : names_in(folder);
  if (std::ranges::binary_search(names, copy_marker_name)) fail_unfinished_copy(folder);
  for (const std::string_view entry : entry_names) {
    if (std::ranges::binary_search(names, entry)) return {inside(folder, entry)};
  }

  Names indexes;
  std::ranges::copy_if(names, std::back_inserter(indexes), is_index_name);
  if (indexes.size() == 1) return {inside(folder, indexes[0])};
  if (indexes.size() > 1) {
    fail(ErrorKind::argument, "{}: holds several indexes, {}; give the one to load", shown(folder),
         format_names(indexes));
  }

  Names shards = shards_among(names);
  std::erase_if(shards, [&](const std::string& name) { return is_uncommitted(folder, name); });
  if (shards.empty()) {
    if (std::ranges::binary_search(names, "snapshots") && !is_url(folder))
      return model_files_in(cached_snapshot(folder), runtime);
    fail_no_model(folder, names);
  }
  check_numbered_shards(folder, shards);
  std::vector<fs::path> files;
  files.reserve(shards.size());
  for (const std::string& shard : shards) files.push_back(inside(folder, shard));
  return files;
}

}  // namespace headrace
