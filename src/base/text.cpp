#include "text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <vector>

#include "arithmetic.hpp"
#include "fail.hpp"

namespace headrace {

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array units{"kB", "MB", "GB", "TB"};
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; value >= 1000 && unit + 1 < units.size(); ++unit) value /= 1000;
  return fmt::format("{:.2f} {}", value, units.at(unit));
}

std::optional<std::uint64_t> parse_bytes(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, std::uint64_t>, 10> units{
      {{"", 1},
       {"b", 1},
       {"kb", 1000},
       {"mb", 1000'000},
       {"gb", 1000'000'000},
       {"tb", 1000'000'000'000},
       {"kib", KiB},
       {"mib", MiB},
       {"gib", KiB * MiB},
       {"tib", MiB * MiB}}};
  text = trim(text);
  double count = 0;
  const auto [rest, error] =
      std::from_chars(text.begin(), text.end(), count, std::chars_format::fixed);
  const std::string suffix = lower_case(trim({rest, text.end()}));
  const auto* unit = std::ranges::find(units, suffix, [](const auto& each) { return each.first; });
  if (error != std::errc() || unit == units.end()) return std::nullopt;
  const double bytes = std::round(count * static_cast<double>(unit->second));
  const bool is_valid = count >= 0 && bytes < 0x1p63 && (unit->second > 1 || bytes == count);
  return is_valid ? std::optional(static_cast<std::uint64_t>(bytes)) : std::nullopt;
}

std::string format_shape(std::span<const std::uint64_t> shape) {
  constexpr std::size_t most = 16;
  std::string out;
  for (const std::uint64_t size : shape.first(std::min(most, shape.size()))) {
    out += fmt::format("{}{}", out.empty() ? "" : ", ", size);
  }
  return fmt::format("[{}{}]", out, shape.size() > most ? ", ..." : "");
}

std::string format_names(std::span<const std::string> names) {
  constexpr std::size_t most = 8;
  std::string out;
  for (const std::string& name : names.first(std::min(most, names.size()))) {
    out += (out.empty() ? "" : ", ") + quote(name);
  }
  if (names.size() > most) out += fmt::format(" and {} more", names.size() - most);
  return out;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string_view nearest_word(std::string_view text, std::span<const std::string_view> words) {
  return std::ranges::min(words, {}, [&](auto word) { return edit_distance(text, word); });
}

std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = lower_case(trim(text));
  if (word == "true" || word == "1" || word == "on" || word == "yes") return true;
  if (word == "false" || word == "0" || word == "off" || word == "no") return false;
  return std::nullopt;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

std::string lower_case(std::string_view text) {
  std::string out(text);
  for (char& c : out) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return out;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  const std::size_t first = text.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(space) - first + 1);
}

bool is_utf16(std::string_view text) {
  return text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
}

void refuse_utf16(std::string_view text, std::string_view file, ErrorKind kind) {
  if (is_utf16(text)) fail(kind, "{}: is saved as UTF-16; save it as UTF-8", file);
}

}  // namespace headrace
