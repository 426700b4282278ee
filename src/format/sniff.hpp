// Telling what a file is from its first bytes.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace headrace {

/// How much of a file's start is looked at.
inline constexpr std::size_t sniff_size = 512;

/// Whether this is the text of a JSON object, as an index is.
bool looks_like_json(std::string_view start);

/// Whether its first 8 bytes could be the length of a safetensors header.
bool looks_like_header_length(std::string_view start);

bool is_lfs_pointer(std::string_view start);

/// Whether it begins as HTML or XML does.
bool is_web_page(std::string_view start);

/// What a file that people mistake for a model really is, and what to do about it.
std::optional<std::string_view> foreign_format(std::string_view start);

}  // namespace headrace
