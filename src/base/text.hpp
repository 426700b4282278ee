// Small helpers for messages and for text that people edit.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "headrace/report.hpp"

namespace headrace {

/// Such as "[2, 3]".
std::string format_shape(std::span<const std::uint64_t> shape);

/// The first few names in quotes, and how many more there are.
std::string format_names(std::span<const std::string> names);

/// The fewest insertions, deletions and replacements that turn one text into the other.
std::size_t edit_distance(std::string_view a, std::string_view b);

/// Reads true, 1, on or yes, and their opposites, in any case.
std::optional<bool> parse_flag(std::string_view text);

std::string lower_case(std::string_view text);

/// `text` without a UTF-8 byte order mark or white space at either end.
std::string_view trim(std::string_view text);

/// Whether `text` starts with a UTF-16 byte order mark.
bool is_utf16(std::string_view text);

}  // namespace headrace
