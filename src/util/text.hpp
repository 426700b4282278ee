// Formatting and parsing of sizes, numbers and other short text.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/error.hpp"
#include "headrace/report.hpp"

namespace headrace::inline util {

/// Formats a size such as "8.03 GB", in powers of 1000.
std::string format_bytes(std::uint64_t bytes);
/// Reads a number of bytes, or a size such as "1.5GB" or "16MiB". Unset for any other text.
std::optional<std::uint64_t> parse_bytes(std::string_view text);

/// Formats a shape such as "[2, 3]".
std::string format_shape(std::span<const std::uint64_t> shape);

/// The first few names in quotes, and how many more there are.
std::string format_names(std::span<const std::string> names);

/// The fewest insertions, deletions and replacements that turn one text into the other.
std::size_t edit_distance(std::string_view a, std::string_view b);

/// The first of the words with the smallest edit distance to `text`. `words` must not be empty.
std::string_view nearest_word(std::string_view text, std::span<const std::string_view> words);

/// The position of `name` among `names`, which is its value if they name an enumeration in order.
/// Otherwise throws an error such as "unknown codec 'zip'; use zstd or lz4", in which `what` is
/// "codec" and `advice` is "zstd or lz4".
std::size_t parse_name(std::string_view name, std::span<const std::string_view> names,
                       std::string_view what, std::string_view advice);

/// Reads true, 1, on or yes, and their opposites, in any case.
std::optional<bool> parse_flag(std::string_view text);

/// Parses a number. Unset unless all of the text is one.
template <class Number>
std::optional<Number> parse_number(std::string_view text, auto... base) {
  Number value{};
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), value, base...);
  return error == std::errc() && rest == text.end() ? std::optional(value) : std::nullopt;
}

/// Splits the text at each separator, and keeps empty fields.
std::vector<std::string_view> split(std::string_view text, char separator);

std::string lower_case(std::string_view text);

/// `text` without a UTF-8 byte order mark or white space at either end.
std::string_view trim(std::string_view text);

/// Whether `text` starts with a UTF-16 byte order mark.
bool is_utf16(std::string_view text);
/// Throws an error that names `file` if `is_utf16(text)`.
void refuse_utf16(std::string_view text, std::string_view file, ErrorKind kind);

}  // namespace headrace::inline util
