#include "model/folder.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <set>

#include "format/format.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::model {
namespace {

using Names = std::vector<std::string>;

// With no index, names such as "model-00001-of-00003.safetensors" still show what is missing.
void check_numbered_shards(const storage::Location& folder, Names shards) {
  constexpr std::size_t digits = 5;
  for (std::string& shard : shards) shard.resize(format::plain_name(shard).size());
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
                  fmt::format("{}: the shard {} is missing; download it", folder.redacted(),
                              quote(numbered(first + i))),
                  ENOENT);
    }
  }
}

bool is_uncommitted(const storage::Location& folder, std::string_view name) {
  return has_generation(name) ||
         (format::is_rank_shard_name(format::plain_name(name)) &&
          std::filesystem::exists(local_status(folder / format::ranks_folder_name)));
}

[[noreturn]] void fail_no_model(const storage::Location& folder, const Names& names) {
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
  } else if (std::ranges::any_of(names,
                                 [](auto& name) { return format::step_of(name).has_value(); })) {
    cause = "holds the steps of a run; give the folder of one";
  }
  throw Error(ErrorKind::not_found, fmt::format("{}: {}", folder.redacted(), cause), ENOENT);
}

// The names in a remote folder, without hidden ones. If the server has no listings or denies them,
// this tries the entry files in turn, and returns the first that exists.
Names discover_names(const storage::Location& folder, storage::Backend& storage) {
  std::exception_ptr failure;
  try {
    if (const auto listed = storage.try_list(folder, storage::ListDepth::children)) {
      Names names;
      for (const storage::ListEntry& entry : *listed) {
        if (!entry.name.starts_with('.')) names.push_back(entry.name);
      }
      return names;
    }
  } catch (const Error& error) {
    if (error.cause() != ErrorCause::denied) throw;
    failure = std::current_exception();
  }
  for (const std::string_view name : entry_names) {
    try {
      storage.open(folder / name, storage::Opening::immutable);
      return {std::string(name)};
    } catch (const Error& error) {
      if (!storage::may_be_absent(error)) throw;
      if (!failure) failure = std::current_exception();
    }
  }
  std::rethrow_exception(failure);
}

// Whether a remote location is a folder, given that opening it as a file failed with `error`.
bool turns_out_to_be_folder(const storage::Location& location, const Error& error,
                            storage::Backend& storage) {
  const std::string name = lower_case(location.name());
  if (format::is_model_file_name(name) || name.ends_with(".json"))
    return error.kind() == ErrorKind::not_found && storage.is_folder(location);
  try {
    return !discover_names(location, storage).empty();
  } catch (const Error& other) {
    if (!storage::may_be_absent(other)) throw;
    return false;
  }
}

}  // namespace

void fail_unfinished_copy(const storage::Location& folder) {
  fail(ErrorKind::format,
       "{}: a copy into this folder has not finished, so it may mix old and new files; run the cp, "
       "pack or unpack again ({} lists the files)",
       folder.redacted(), copy_marker_name);
}

void refuse_unfinished_copies(std::span<const storage::Location> files, storage::Backend& storage) {
  std::set<storage::Location> folders;
  for (const storage::Location& file : files) {
    if (file.traits().is_writable) folders.insert(file.parent());
  }
  for (const storage::Location& folder : folders) {
    if (storage.open_if_exists(folder / copy_marker_name))
      fail_unfinished_copy(folder.empty() ? storage::Location::local(".") : folder);
  }
}

Names ending_in(Names names, std::string_view ending) {
  std::erase_if(names,
                [&](const std::string& name) { return !lower_case(name).ends_with(ending); });
  return names;
}

Names shards_among(const Names& names) {
  Names shards;
  for (const format::Format* format : format::formats()) {
    if (!format->holds_models) continue;
    std::ranges::copy_if(names, std::back_inserter(shards), [&](const std::string& name) {
      const std::string original = format::original_name(name);
      return format::format_for_name(original) == format &&
             (original == name || !std::ranges::binary_search(names, original));
    });
    if (!shards.empty()) break;
  }
  return shards;
}

storage::Location cached_hub_snapshot(const storage::Location& repository,
                                      storage::Backend& storage) {
  const storage::Location snapshots = repository / "snapshots";
  const Names revisions = storage.visible_names(snapshots);
  const std::string main(trim(read_small_file(repository.path() / "refs/main").value_or("")));
  if (std::ranges::binary_search(revisions, main)) return snapshots / main;
  if (revisions.size() == 1) return snapshots / revisions[0];
  fail(ErrorKind::argument,
       "{}: has {} snapshots, and refs/main names none of them; give one's folder",
       repository.redacted(), revisions.size());
}

std::vector<storage::Location> model_files_in(const storage::Location& folder,
                                              storage::Backend& storage) {
  const Names names =
      folder.is_local() ? storage.visible_names(folder) : discover_names(folder, storage);
  if (std::ranges::binary_search(names, copy_marker_name)) fail_unfinished_copy(folder);
  for (const std::string_view entry : entry_names) {
    if (std::ranges::binary_search(names, entry)) return {folder / entry};
  }

  Names indexes;
  std::ranges::copy_if(names, std::back_inserter(indexes), format::is_index_name);
  if (indexes.size() == 1) return {folder / indexes[0]};
  if (indexes.size() > 1) {
    fail(ErrorKind::argument, "{}: holds several indexes, {}; give the one to load",
         folder.redacted(), format_names(indexes));
  }

  Names shards = shards_among(names);
  std::erase_if(shards, [&](const std::string& name) { return is_uncommitted(folder, name); });
  if (shards.empty()) {
    if (std::ranges::binary_search(names, "snapshots") && folder.is_local())
      return model_files_in(cached_hub_snapshot(folder, storage), storage);
    fail_no_model(folder, names);
  }
  check_numbered_shards(folder, shards);
  std::vector<storage::Location> files;
  files.reserve(shards.size());
  for (const std::string& shard : shards) files.push_back(folder / shard);
  return files;
}

std::filesystem::file_status local_status(const storage::Location& location) {
  std::error_code ignored;
  return location.is_local() ? std::filesystem::status(location.path(), ignored)
                             : std::filesystem::file_status(std::filesystem::file_type::not_found);
}

bool is_link(const storage::Location& location) {
  std::error_code ignored;
  return location.is_local() && std::filesystem::is_symlink(location.path(), ignored);
}

void for_each_file_at(const storage::Location& place, std::size_t count,
                      const std::function<void(std::size_t)>& each) {
  storage::for_each_file(place.is_remote(), count, each);
}

std::unique_ptr<storage::Store> open_unless_folder(const storage::Location& location,
                                                   storage::Backend& storage) {
  if (location.is_local() ? storage.is_folder(location) : location.name().empty()) return nullptr;
  try {
    return storage.open(location, storage::Opening::immutable);
  } catch (const Error& error) {
    if (location.is_local() || !storage::may_be_absent(error) ||
        !turns_out_to_be_folder(location, error, storage))
      throw;
    return nullptr;
  }
}

std::unique_ptr<storage::Store> open_listed_file(const storage::Location& location,
                                                 storage::Backend& storage) {
  try {
    return storage.open(location, storage::Opening::immutable);
  } catch (const Error& error) {
    if (!storage::may_be_absent(error)) throw;
    auto packed = storage.open_if_exists(location.parent() / format::packed_name(location.name()));
    if (!packed) throw;
    return packed;
  }
}

}  // namespace headrace::model
