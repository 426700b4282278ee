// The shard index of a model, such as model.safetensors.index.json: a JSON file that says which
// file holds each tensor.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::format {

/// The limit, in bytes, for a shard index or a manifest.
inline constexpr std::uint64_t max_index_size = 100'000'000;

/// For a writer: throws if a shard index or a manifest of this size could not be read again.
void check_listing_size(std::uint64_t size);

/// Normalizes the name of a shard that `file` lists, and throws unless it stays within that file's
/// folder. Only the name is judged: a link in the folder may lead anywhere, as a model cache's do.
std::string confined_name(const std::string& shard, std::string_view file);

/// Each shard's path, relative to the index's folder and within it, with its tensors' names.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

ShardIndex parse_index(std::string_view text, std::string_view file);
std::string index_text(const ShardIndex& index, std::uint64_t total_size);

}  // namespace headrace::format
