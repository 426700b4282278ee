// Small helpers for messages and for text that people edit.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/detail/sizes.hpp"
#include "headrace/error.hpp"
#include "headrace/report.hpp"

namespace headrace {

/// Such as "[2, 3]".
std::string format_shape(std::span<const std::uint64_t> shape);

/// The first few names in quotes, and how many more there are.
std::string format_names(std::span<const std::string> names);

/// The fewest insertions, deletions and replacements that turn one text into the other.
std::size_t edit_distance(std::string_view a, std::string_view b);

/// The first of the words that is fewest edits away. There must be one.
std::string_view nearest_word(std::string_view text, std::span<const std::string_view> words);

/// Reads true, 1, on or yes, and their opposites, in any case.
std::optional<bool> parse_flag(std::string_view text);

/// Unset unless all of the text is such a number.
template <class Number>
std::optional<Number> parse_number(std::string_view text, auto... base) {
  Number value{};
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && rest == text.end() ? std::optional(value) : std::nullopt;
}

/// Empty parts count.
std::vector<std::string_view> split(std::string_view text, char separator);

std::string lower_case(std::string_view text);

/// `text` without a UTF-8 byte order mark or white space at either end.
std::string_view trim(std::string_view text);

/// Whether `text` starts with a UTF-16 byte order mark.
bool is_utf16(std::string_view text);
/// Throws if it does.
void refuse_utf16(std::string_view text, std::string_view file, ErrorKind kind);

}  // namespace headrace
