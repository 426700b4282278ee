#include "util/text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <vector>

#include "util/error.hpp"

namespace headrace::inline util {
namespace {

// "M" and "MB" are powers of 1000, and "Mi" and "MiB" are powers of 1024.
std::optional<double> bytes_in_unit(std::string_view unit) {
  const std::string lower = lower_case(unit);
  if (lower.empty() || lower == "b") return 1;
  const std::size_t prefix = std::string_view("kmgtpe").find(lower[0]);
  if (prefix == std::string_view::npos) return std::nullopt;
  const auto power = static_cast<double>(prefix + 1);
  const std::string_view ending = std::string_view(lower).substr(1);
  if (ending == "i" || ending == "ib") return std::pow(1024, power);
  // Kubernetes has no "g", and Docker's is a power of 1024, so that spelling is ambiguous.
  const bool is_kubernetes_letter = unit == "k" || (ending.empty() && unit != lower);
  if (ending == "b" || is_kubernetes_letter) return std::pow(1000, power);
  return std::nullopt;
}

}  // namespace

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array units{"kB", "MB", "GB", "TB"};
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; value >= 1000 && unit + 1 < units.size(); ++unit) value /= 1000;
  return fmt::format("{:.2f} {}", value, units.at(unit));
}

std::optional<std::uint64_t> parse_bytes(std::string_view text) {
  text = trim(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  double count = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || count < 0) return std::nullopt;
  const std::string_view suffix = trim({rest, text.end()});
  // Kubernetes prints 1.2Gi in thousandths of a byte, as 1288490188800m. A small number with this
  // suffix is more likely Docker's spelling of MiB, and is refused.
  const auto unit = suffix == "m" && count >= 1e9 ? 1e-3 : bytes_in_unit(suffix);
  if (!unit) return std::nullopt;
  const double bytes = std::round(count * *unit);
  const bool is_valid = bytes < 0x1p63 && (*unit != 1 || bytes == count);
  return is_valid ? std::optional(static_cast<std::uint64_t>(bytes)) : std::nullopt;
}

std::string format_shape(std::span<const std::uint64_t> shape) {
  constexpr std::size_t max_shown = 16;
  std::string out;
  for (const std::uint64_t size : shape.first(std::min(max_shown, shape.size()))) {
    out += fmt::format("{}{}", out.empty() ? "" : ", ", size);
  }
  return fmt::format("[{}{}]", out, shape.size() > max_shown ? ", ..." : "");
}

std::string format_names(std::span<const std::string> names) {
  constexpr std::size_t max_shown = 8;
  std::string out;
  for (const std::string& name : names.first(std::min(max_shown, names.size()))) {
    out += (out.empty() ? "" : ", ") + quote(name);
  }
  if (names.size() > max_shown) out += fmt::format(" and {} more", names.size() - max_shown);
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

std::size_t parse_name(std::string_view name, std::span<const std::string_view> names,
                       std::string_view what, std::string_view advice) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    fail(ErrorKind::argument, "unknown {} {}; use {}", what, quote(name), advice);
  return static_cast<std::size_t>(found - names.begin());
}

std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = lower_case(trim(text));
  if (word == "true" || word == "1" || word == "on" || word == "yes") return true;
  if (word == "false" || word == "0" || word == "off" || word == "no") return false;
  return std::nullopt;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> fields;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    fields.push_back(text.substr(0, end));
  }
  return fields;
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

}  // namespace headrace::inline util
