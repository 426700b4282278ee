#pragma once

#include <array>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "manifest.hpp"
#include "names.hpp"
#include "runtime.hpp"
#include "step_names.hpp"

namespace headrace {

/// A folder loads as the first of these files that it holds, which is its entry file. The order is
/// transformers': one whole file comes before an index. The files that transformers cannot read
/// come last, so that they never hide a model that it has saved.
inline constexpr std::array<std::string_view, 5> entry_names{
    usual_model_name, usual_index_name, "model.safetensors.hrpack", "model.hrpack", manifest_name};

/// A folder holds this file while a copy is replacing several of the folder's files.
inline constexpr std::string_view copy_marker_name = "headrace-copy-unfinished.txt";
/// Throws the error for a folder that holds that file.
[[noreturn]] void fail_unfinished_copy(const std::filesystem::path& folder);
/// Throws that error if any of the files lies in such a folder. Web servers are not asked, since no
/// copy writes to one.
void refuse_unfinished_copies(std::span<const std::filesystem::path> files, const Runtime& runtime);

/// Whether a file of this name lists shards: an index or a manifest.
inline bool is_listing_name(std::string_view name) {
  return name.ends_with(".index.json") || name == manifest_name;
}
/// Whether the name is that of a shard which counts only while an index or a manifest names it.
inline bool has_generation(std::string_view name) {
  return model_shards.generation_of(name) || step_shard_of(name);
}

/// In either case. The ending is in lower case.
std::vector<std::string> ending_in(std::vector<std::string> names, std::string_view ending);
/// The safetensors and packed files among sorted names, but no packed one beside its original.
std::vector<std::string> shards_among(const std::vector<std::string>& names);

/// Sorted. Hidden files are left out: macOS saves a "._name" beside each file that it copies.
std::vector<std::string> names_in(const std::filesystem::path& folder);
/// The same, but none where the folder does not exist.
std::vector<std::string> names_if_any(const std::filesystem::path& folder);
/// The same for a folder that may be remote, where hidden names count too.
std::vector<std::string> names_if_any(const std::filesystem::path& folder, const Runtime& runtime);

/// Of a repository's folder in the Hugging Face cache: that of refs/main, or else the only one.
std::filesystem::path cached_snapshot(const std::filesystem::path& repository);

/// The files that stand for the model in a folder: its entry file, its only index, or else all its
/// safetensors files, packed or not, except those of a save that was never committed.
/// A repository's folder in the Hugging Face cache stands for its main snapshot.
std::vector<std::filesystem::path> model_files_in(const std::filesystem::path& folder,
                                                  const Runtime& runtime);

}  // namespace headrace
