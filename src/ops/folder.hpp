#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime.hpp"

namespace headrace {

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

/// The files that stand for the model in a folder: its manifest, its index, or else all its
/// safetensors files, packed or not, but those of a save that was never committed.
/// A repository's folder in the Hugging Face cache stands for its main snapshot.
std::vector<std::filesystem::path> model_files_in(const std::filesystem::path& folder,
                                                  const Runtime& runtime);

}  // namespace headrace
