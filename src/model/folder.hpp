// Finding the files of a model, in a folder on a drive or on a server.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "format/manifest.hpp"
#include "format/names.hpp"
#include "storage/backend.hpp"

namespace headrace::model {

/// A folder loads as the first of these files that it holds, which is its entry file. The order is
/// transformers': one whole file comes before a shard index. The files that transformers cannot
/// read come last, so that they never hide a model that it has saved.
inline constexpr std::array<std::string_view, 5> entry_names{
    format::usual_model_name, format::usual_index_name, "model.safetensors.hrpack", "model.hrpack",
    format::manifest_name};

/// A folder holds this file while a copy is replacing several of the folder's files.
inline constexpr std::string_view copy_marker_name = "headrace-copy-unfinished.txt";
/// Throws the error for a folder that holds the copy marker.
[[noreturn]] void fail_unfinished_copy(const storage::Location& folder);
/// Throws that error if any of the files lies in such a folder. Read-only backends are not asked,
/// since no copy writes to them.
void refuse_unfinished_copies(std::span<const storage::Location> files, storage::Backend& storage);

/// Whether a file of this name lists shards: a shard index, a manifest or DCP's .metadata.
inline bool is_listing_name(std::string_view name) {
  return name.ends_with(".index.json") || name == format::manifest_name ||
         name == format::dcp_metadata_name;
}
/// Whether the name is that of a shard which counts only while a shard index or a manifest lists
/// it.
inline bool has_generation(std::string_view name) {
  return format::model_shards.generation_of(name) || format::step_shard_of(name);
}

/// The names that end in `ending`, in either case. `ending` must be in lower case.
std::vector<std::string> ending_in(std::vector<std::string> names, std::string_view ending);
/// The files of a model among sorted names: those of the first format in the table that has any.
/// A packed file counts as safetensors, and is left out if its original is there too.
std::vector<std::string> shards_among(const std::vector<std::string>& names);

/// For a repository's folder in the Hugging Face cache, which must be local: the hub snapshot that
/// refs/main names, or else the only one.
storage::Location cached_hub_snapshot(const storage::Location& repository,
                                      storage::Backend& storage);

/// The files that stand for the model in a folder: its entry file, pytorch_model.bin or the like,
/// its only shard index, or else all its shards, except those of a save that was never committed.
/// A folder with none of these stands for its one model in PyTorch's formats or GGUF. A
/// repository's folder in the Hugging Face cache stands for its hub snapshot. Where a server does
/// not list the folder, only an entry file is found. Never empty.
std::vector<storage::Location> model_files_in(const storage::Location& folder,
                                              storage::Backend& storage);

/// The type of a file on a drive, with links followed. A URL is reported as absent, with no
/// request.
std::filesystem::file_status local_status(const storage::Location& location);
/// Whether the location is a symbolic link, which only a drive has.
bool is_link(const storage::Location& location);

/// Calls `each` with every number below `count`, for files in the same storage as `place`. On a
/// server, the calls run in parallel.
void for_each_file_at(const storage::Location& place, std::size_t count,
                      const std::function<void(std::size_t)>& each);

/// Opens a file, and returns null if the location is a folder. A URL must have been resolved.
std::unique_ptr<storage::Store> open_unless_folder(const storage::Location& location,
                                                   storage::Backend& storage);
/// Opens a file that a shard index or a manifest lists, or else its packed form.
std::unique_ptr<storage::Store> open_listed_file(const storage::Location& location,
                                                 storage::Backend& storage);

}  // namespace headrace::model
