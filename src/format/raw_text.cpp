#include "format/raw_text.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <set>

#include "util/arithmetic.hpp"
#include "util/text.hpp"

namespace headrace::format {
namespace {

bool is_printable(unsigned char c) { return (c >= ' ' && c <= '~') || (c >= '\t' && c <= '\r'); }

// Logs and ISO 2022 use the escape code, and DOS ends a file with 0x1a.
bool is_control_code(std::uint32_t c) {
  return (c < ' ' && (c < '\t' || c > '\r') && c != 0x1b && c != 0x1a) || c == 0x7f;
}

// The most significant byte of each element, without the sign. It is empty if one of them is a
// separator, which in text may well recur at that distance.
std::string top_bytes(std::string_view start, std::size_t width) {
  std::string tops;
  for (std::size_t i = width - 1; i < start.size(); i += width) {
    if (std::string_view(" ,\t\n").find(start[i]) != std::string_view::npos) return {};
    tops += static_cast<char>(static_cast<unsigned char>(start[i]) & 0x7fU);
  }
  return tops;
}

bool are_within(int spread, std::string_view tops) {
  return tops.size() > 1 && std::ranges::max(tops) - std::ranges::min(tops) <= spread;
}

// Whether one top byte makes up a third of a short sample, as when numbers cluster.
bool is_short_cluster(std::string_view tops) {
  return tops.size() < 64 &&
         std::ranges::any_of(
             tops, [&](char top) { return 3 * std::ranges::count(tops, top) > std::ssize(tops); });
}

// Whether the bytes are text in an encoding such as Latin-1, KOI8, Shift JIS or GBK. A tenth of
// random bytes are control codes, and more of real tokens' bytes are. So a long sample without one
// is text, and a short sample must also consist of words.
bool is_legacy_text(std::string_view bytes) {
  if (std::ranges::any_of(bytes, [](unsigned char c) { return is_control_code(c); })) return false;
  const std::size_t size = bytes.size();
  if (size >= 128) return true;
  const bool is_tiny = size < 32;
  const auto in_words = std::ranges::count_if(bytes, [&](unsigned char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c >= (is_tiny ? 0xc0 : 0xa0) ||
           std::string_view(" ,.\r\n").find(static_cast<char>(c)) != std::string_view::npos;
  });
  return 10 * static_cast<std::size_t>(in_words) >= 9 * size &&
         (!is_tiny || (size >= 12 && bytes.find(' ') != std::string_view::npos));
}

// Raw records may follow a header of text, so the end of a file must be text too.
bool ends_as_text(const FileProbe& file) {
  const std::string end = last_bytes(file, sniff_size);
  return is_text(end) || is_legacy_text(end);
}

// Numbers that are equal or close can consist of printable bytes too. Their top bytes are then
// close. Floats of a few values, such as smoothed labels, can have any top bytes.
bool is_narrow_text(const FileProbe& file, std::size_t width, bool are_floats) {
  const std::string tops = top_bytes(file.start, width);
  const bool are_few_values = tops.size() >= 64 && std::set(tops.begin(), tops.end()).size() <= 4;
  if (are_floats && are_few_values) return false;
  return ((is_text(file.start) && !are_within(1, tops)) ||
          (is_legacy_text(file.start) && !are_within(8, tops) && !is_short_cluster(tops))) &&
         ends_as_text(file);
}

std::u32string code_units(std::string_view bytes, std::size_t width, std::endian order) {
  std::u32string units;
  for (; bytes.size() >= width; bytes.remove_prefix(width)) {
    std::string unit(bytes.substr(0, width));
    if (order == std::endian::big) std::ranges::reverse(unit);
    unit.resize(4);
    units += integer_at<char32_t>(unit, 0);
  }
  return units;
}

// Whether nine tenths of the code units are Latin, punctuation, East Asian, emoji, or of one other
// alphabet. Token numbers are spread far more widely.
bool is_one_script(std::u32string_view units) {
  constexpr std::array<std::pair<char32_t, char32_t>, 7> common{{{0, 0x17f},
                                                                 {0x2000, 0x206f},
                                                                 {0x3000, 0x30ff},
                                                                 {0x4e00, 0x9fff},
                                                                 {0xac00, 0xdfff},
                                                                 {0xff00, 0xffef},
                                                                 {0x1f300, 0x1faff}}};
  std::map<char32_t, std::size_t> pages;
  std::size_t others = 0;
  std::size_t alphabet = 0;
  for (const char32_t unit : units) {
    if (is_control_code(unit) || unit > 0x10ffff) return false;
    if (std::ranges::any_of(common, [&](auto in) { return unit >= in.first && unit <= in.second; }))
      continue;
    ++others;
    alphabet = std::max(alphabet, ++pages[unit / 256]);
  }
  return 10 * (others - alphabet) <= units.size();
}

bool has_words(std::u32string_view units) {
  const auto breaks = std::ranges::count_if(units, [](char32_t unit) {
    return std::u32string_view(U" \n\u3001\u3002\uff0c").find(unit) != std::u32string_view::npos;
  });
  return units.size() >= 8 && 64 * static_cast<std::size_t>(breaks) >= units.size() &&
         std::set(units.begin(), units.end()).size() > 4;
}

bool is_named_as_text(std::string_view name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(
      std::array{".html", ".htm", ".xml", ".txt", ".json", ".jsonl", ".csv", ".tsv"},
      [&](const char* ending) { return lower.ends_with(ending); });
}

bool is_named_as_data(std::string_view name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(std::array{".bin", ".npy", ".raw", ".tok", ".tokens", ".u16", ".u32"},
                             [&](const char* ending) { return lower.ends_with(ending); });
}

// `start` is the beginning of a file of `size` characters.
bool is_error_message(std::string_view start, std::uint64_t size) {
  if (!is_text(start) && !is_legacy_text(start)) return false;
  if (size <= 64 * KiB && trim(start).starts_with("{\"")) return true;
  const std::string text = lower_case(start);
  return size <= KiB &&
         std::ranges::any_of(
             std::array{"error", "not found", "denied", "forbidden", "unauthorized", "invalid",
                        "restricted", "expired", "unavailable", "too many requests", "rate limit",
                        "bad request", "gateway", "timeout"},
             [&](const char* word) { return text.find(word) != std::string::npos; });
}

enum class WideText : std::uint8_t {
  no,
  yes,
  or_tokens,  // it is also a run of byte-level tokens
};

// Whether the file is UTF-16 or UTF-32.
WideText wide_text_in(const FileProbe& file, std::size_t width) {
  constexpr char32_t byte_order_mark = 0xfeff;
  WideText found = WideText::no;
  for (const std::size_t unit_width : {2UL, 4UL}) {
    for (const std::endian order : {std::endian::little, std::endian::big}) {
      const std::u32string units = code_units(file.start, unit_width, order);
      if (units.size() > 5 && units[0] == byte_order_mark && is_one_script(units.substr(1)))
        return WideText::yes;
      if (!has_words(units) || !is_one_script(units)) continue;
      const auto latin = std::ranges::count_if(units, [](char32_t unit) { return unit < 0x370; });
      if (unit_width != width || order == std::endian::big ||
          2 * static_cast<std::size_t>(latin) <= units.size())
        return WideText::yes;
      found = WideText::or_tokens;
    }
  }
  return found;
}

// A download may have left an error under a shard's name, so the name alone is not enough.
bool is_likely_tokens(const FileProbe& file, std::size_t width) {
  std::string narrow(file.start);
  std::erase(narrow, '\0');
  return is_named_as_data(file.name) && !is_web_page(narrow) &&
         !is_error_message(narrow, file.size / width);
}

}  // namespace

std::string last_bytes(const FileProbe& file, std::uint64_t max_size) {
  const std::uint64_t size = std::min(max_size, file.size);
  if (file.size == file.start.size()) return std::string(file.start.substr(file.size - size));
  return file.read({file.size - size, size});
}

bool is_text(std::string_view bytes) {
  std::size_t stray = 0;
  unsigned continuations = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    const auto c = static_cast<unsigned char>(bytes[i]);
    if (c < 0x80 && !is_printable(c)) return false;
    const auto ones = static_cast<unsigned>(std::countl_one(c));
    if (ones == 1 && continuations > 0) {
      --continuations;
      continue;
    }
    const bool was_cut_off = i < 3 && bytes.size() == sniff_size;
    if (continuations > 0 || ones > 4 || (ones == 1 && !was_cut_off)) ++stray;
    continuations = ones >= 2 && ones <= 4 ? ones - 1 : 0;
  }
  return stray * 20 <= bytes.size();
}

std::optional<std::string_view> unwanted_text(const FileProbe& file, DType dtype,
                                              bool is_dtype_stated) {
  constexpr std::uint64_t shortest_text = 6;  // fewer bytes are too often printable by chance
  constexpr std::uint64_t largest_error_page = MiB;
  const std::size_t width = std::max(1U, bit_width(dtype) / 8);
  const bool are_floats = dtype >= DType::f16;  // of the dtypes that are wider than a byte
  const bool may_be_corpus = width == 1;
  const bool is_corpus = may_be_corpus && is_named_as_text(file.name);
  const bool is_page =
      is_web_page(file.start) && !is_corpus && (!may_be_corpus || file.size <= largest_error_page);
  if (is_page || is_lfs_pointer(file.start)) return foreign_format(file.start);
  if (is_corpus || file.size < shortest_text) return std::nullopt;
  if (may_be_corpus) {
    if (!is_error_message(file.start, file.size) || !ends_as_text(file)) return std::nullopt;
    return "text that looks like a server's error; download it again, or name it .txt if it is a "
           "corpus";
  }
  const WideText wide = wide_text_in(file, width);
  if (wide == WideText::yes || is_narrow_text(file, width, are_floats))
    return "text, such as a server's error; download it again, or tokenize it";
  if (wide == WideText::no || is_dtype_stated || is_likely_tokens(file, width)) return std::nullopt;
  return "text in UTF-16 or UTF-32; tokenize it, or give stored_dtype if it holds byte-level "
         "tokens";
}

}  // namespace headrace::format
