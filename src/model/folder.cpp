#include "model/folder.hpp"

#include <algorithm>
#include <cerrno>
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
  for (std::string& shard : shards) shard.resize(format::plain_name(shard).size());
  std::ranges::sort(shards);
  std::set<std::string> checked;
  for (const std::string& shard : shards) {
    const auto numbered = format::NumberedName::parse(shard);
    if (!numbered || !checked.insert(numbered->name(0)).second) continue;
    // Some models count from zero.
    const unsigned first = std::ranges::binary_search(shards, numbered->name(0)) ? 0 : 1;
    for (std::uint64_t i = 0; i < numbered->count; ++i) {
      if (std::ranges::binary_search(shards, numbered->name(first + i))) continue;
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: the shard {} is missing; download it", folder.redacted(),
                              quote(numbered->name(first + i))),
                  ENOENT);
    }
  }
}

bool is_uncommitted(const storage::Location& folder, std::string_view name) {
  return has_generation(name) ||
         (format::is_rank_shard_name(format::plain_name(name)) &&
          std::filesystem::exists(local_status(folder / format::ranks_folder_name)));
}

// The entry files in PyTorch's formats. The first two are transformers', in its order, and the
// third is diffusers'.
constexpr std::array<std::string_view, 5> torch_entry_names{
    "pytorch_model.bin", "pytorch_model.bin.index.json", "diffusion_pytorch_model.bin",
    "adapter_model.bin", format::dcp_metadata_name};

// Trainers and llama.cpp keep files with these words in their names beside a model's weights.
constexpr std::array<std::string_view, 12> not_weights{
    "training_args", "optimizer", "optim_states", "scheduler",         "rng_state", "random_states",
    "scaler",        "sampler",   "tokenizer",    "custom_checkpoint", "mmproj",    "imatrix"};

bool may_be_weights(const std::string& name) {
  const std::string lower = lower_case(name);
  const auto has_word = [&](std::string_view word) {
    const std::size_t at = lower.find(word);
    return at == 0 || (at != std::string::npos &&
                       std::isalpha(static_cast<unsigned char>(lower[at - 1])) == 0);
  };
  return (format::is_model_file_name(lower) || lower.ends_with(".bin")) &&
         format::format_for_name(lower) == nullptr && std::ranges::none_of(not_weights, has_word);
}

// The files of the one model in PyTorch's formats or GGUF. Empty if there is none.
Names other_model_files(const storage::Location& folder, const Names& names,
                        storage::Backend& storage) {
  for (const std::string_view entry : torch_entry_names) {
    if (std::ranges::binary_search(names, entry)) return {std::string(entry)};
  }
  if (!ending_in(names, ".distcp").empty()) {
    if (!folder.is_local() || storage.exists(folder / format::dcp_metadata_name))
      return {std::string(format::dcp_metadata_name)};
    throw Error(
        ErrorKind::not_found,
        fmt::format("{}: holds .distcp files but no .metadata: a save did not finish, a copy "
                    "left the hidden file out, or each rank wrote its own, such as "
                    "__0.metadata, which you can give",
                    folder.redacted()),
        ENOENT);
  }
  Names files = ending_in(names, ".bin.index.json");
  if (files.empty()) std::ranges::copy_if(names, std::back_inserter(files), may_be_weights);
  std::set<std::string> models;
  for (const std::string& file : files) {
    const auto numbered = format::NumberedName::parse(file);
    models.insert(numbered ? numbered->name(1) : file);
  }
  if (models.size() > 1) {
    fail(ErrorKind::argument, "{}: holds several models, {}; give the one to load",
         folder.redacted(), format_names(Names(models.begin(), models.end())));
  }
  return files;
}

// The files of the model in a folder that has no committed safetensors shard.
Names files_without_safetensors(const storage::Location& folder, const Names& names,
                                storage::Backend& storage) {
  std::string_view cause = "holds no safetensors file, and no weights of PyTorch or in GGUF";
  if (!shards_among(names).empty()) {
    cause = "holds shards with no index or manifest: a save did not finish, or a copy left it out";
  } else if (std::ranges::any_of(names,
                                 [](auto& name) { return format::step_of(name).has_value(); })) {
    cause = "holds the steps of a run; give the folder of one";
  } else if (Names files = other_model_files(folder, names, storage); !files.empty()) {
    return files;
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
  Names tried(entry_names.begin(), entry_names.end());
  tried.insert(tried.end(), torch_entry_names.begin(), torch_entry_names.end());
  for (const std::string& name : tried) {
    try {
      storage.open(folder / name, storage::Opening::immutable);
      return {name};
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

// For a file that does not exist: throws an error that names its packed form, if there is one.
void fail_if_packed(const storage::Location& location, storage::Backend& storage) {
  const std::string name(location.name());
  if (!format::is_safetensors_name(name)) return;
  for (const std::string& stem : {name, name.substr(0, name.rfind('.'))}) {
    const std::string packed = format::packed_name(stem);
    if (!storage.open_if_exists(location.parent() / packed)) continue;
    throw Error(ErrorKind::not_found,
                fmt::format("{}: does not exist, but the packed file {} does; give that name",
                            location.redacted(), packed),
                ENOENT);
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

  // As in those libraries, the model's own file comes before other safetensors files, such as an
  // adapter's. diffusers prefers the same model in safetensors.
  Names shards = shards_among(names);
  const bool has_diffusers_shard = std::ranges::any_of(
      shards, [](const std::string& name) { return name.starts_with("diffusion_pytorch_model"); });
  for (const auto entry : std::span(torch_entry_names).first(has_diffusers_shard ? 2 : 3)) {
    if (std::ranges::binary_search(names, entry)) return {folder / entry};
  }

  Names indexes;
  std::ranges::copy_if(names, std::back_inserter(indexes), format::is_index_name);
  if (indexes.size() == 1) return {folder / indexes[0]};
  if (indexes.size() > 1) {
    fail(ErrorKind::argument, "{}: holds several indexes, {}; give the one to load",
         folder.redacted(), format_names(indexes));
  }

  std::erase_if(shards, [&](const std::string& name) { return is_uncommitted(folder, name); });
  if (shards.empty()) {
    if (std::ranges::binary_search(names, "snapshots") && folder.is_local())
      return model_files_in(cached_hub_snapshot(folder, storage), storage);
    shards = files_without_safetensors(folder, names, storage);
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
    if (!storage::may_be_absent(error)) throw;
    if (!location.is_local() && turns_out_to_be_folder(location, error, storage)) return nullptr;
    if (error.kind() == ErrorKind::not_found) fail_if_packed(location, storage);
    throw;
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
