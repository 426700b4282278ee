// The index of a sharded model.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

inline constexpr std::uint64_t max_index_size = 100'000'000;

/// Throws unless an index or a manifest of this many bytes could be read again.
void check_listing_size(std::uint64_t size);

/// Each shard's path, relative to the index's folder and within it, with its tensors' names.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

ShardIndex parse_index(std::string_view text, std::string_view file);
std::string index_text(const ShardIndex& index, std::uint64_t total_size);

}  // namespace headrace
