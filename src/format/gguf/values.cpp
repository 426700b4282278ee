#include "format/gguf/values.hpp"

#include <array>
#include <charconv>
#include <cmath>

#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/utf8.hpp"

namespace headrace::format::gguf {
namespace {

// In the order of their numbers in a file.
enum class ValueType : std::uint8_t {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  f32,
  boolean,
  string,
  array,
  u64,
  i64,
  f64
};

constexpr int max_array_depth = 16;

ValueType read_type(ByteCursor& in) {
  const auto type = in.number<std::uint32_t>();
  if (type <= static_cast<std::uint32_t>(ValueType::f64)) return static_cast<ValueType>(type);
  fail(ErrorKind::format, "{}: has a metadata value of the unknown type {}", in.file(), type);
}

std::string_view read_string(ByteCursor& in) { return in.take(in.number<std::uint64_t>()); }

void append_escape(std::string& out, std::uint32_t unit) {
  const auto digit = [&](unsigned shift) { return "0123456789abcdef"[unit >> shift & 15U]; };
  out.append({'\\', 'u', digit(12), digit(8), digit(4), digit(0)});
}

// Appends text as UTF-8, or as the inside of a JSON string. That is ASCII, which Python takes in a
// fraction of the time.
void append_text(std::string& out, std::string_view text, bool is_json) {
  while (!text.empty()) {
    const auto [code, length] = first_code_point(text);
    if (length == 0) {
      append_escape(out, 0xdc00U + static_cast<unsigned char>(text[0]));
    } else if (!is_json) {
      out += text.substr(0, length);
    } else if (length == 1 && code >= ' ' && code != '"' && code != '\\') {
      out += text[0];
    } else if (code < 0x10000) {
      append_escape(out, code);
    } else {  // a surrogate pair
      append_escape(out, 0xd800 + ((code - 0x10000) >> 10U));
      append_escape(out, 0xdc00 + (code & 0x3ffU));
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
}

template <class Number>
void append_number(std::string& out, Number value) {
  std::array<char, 32> digits{};
  out.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
}

// The spellings of NaN and infinity are those that Python's json module reads.
template <class Float>
void append_float(std::string& out, Float value) {
  if (std::isnan(value)) return void(out += "NaN");
  if (std::signbit(value)) out += '-';
  value = std::abs(value);
  if (std::isinf(value)) return void(out += "Infinity");
  if (value >= Float{1e9} || value != std::floor(value)) return append_number(out, value);
  append_number(out, static_cast<std::uint32_t>(value));
  out += ".0";
}

void skip_array(ByteCursor& in, int depth) {
  // The bytes of a value of each type, or 0 if that varies.
  constexpr std::array<std::uint64_t, 13> widths{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
  if (depth == max_array_depth)
    fail(ErrorKind::format, "{}: nests arrays deeper than {} levels", in.file(), max_array_depth);
  const ValueType type = read_type(in);
  const auto count = in.number<std::uint64_t>();
  if (const std::uint64_t width = widths.at(static_cast<std::size_t>(type)); width > 0)
    return void(in.take(checked_multiply(count, width).value_or(UINT64_MAX)));
  for (std::uint64_t i = 0; i < count; ++i)
    type == ValueType::string ? void(read_string(in)) : skip_array(in, depth + 1);
}

void append_json(std::string& out, ByteCursor& in, ValueType type);

// The array must have passed `skip_array`.
void append_array(std::string& out, ByteCursor& in) {
  const ValueType type = read_type(in);
  const auto count = in.number<std::uint64_t>();
  out += '[';
  for (std::uint64_t i = 0; i < count; ++i) {
    if (i > 0) out += ',';
    append_json(out, in, type);
  }
  out += ']';
}

void append_json(std::string& out, ByteCursor& in, ValueType type) {
  switch (type) {
    case ValueType::u8:
      return append_number(out, in.number<std::uint8_t>());
    case ValueType::i8:
      return append_number(out, in.number<std::int8_t>());
    case ValueType::u16:
      return append_number(out, in.number<std::uint16_t>());
    case ValueType::i16:
      return append_number(out, in.number<std::int16_t>());
    case ValueType::u32:
      return append_number(out, in.number<std::uint32_t>());
    case ValueType::i32:
      return append_number(out, in.number<std::int32_t>());
    case ValueType::u64:
      return append_number(out, in.number<std::uint64_t>());
    case ValueType::i64:
      return append_number(out, in.number<std::int64_t>());
    case ValueType::f32:
      return append_float(out, in.number<float>());
    case ValueType::f64:
      return append_float(out, in.number<double>());
    case ValueType::boolean:
      return void(out += in.number<std::uint8_t>() != 0 ? "true" : "false");
    case ValueType::array:
      return append_array(out, in);
    case ValueType::string:
      out += '"';
      append_text(out, read_string(in), true);
      out += '"';
  }
}

}  // namespace

std::string read_name(ByteCursor& in) {
  const std::string_view stored = read_string(in);
  std::string name;
  append_text(name, stored, false);
  if (name != stored)
    fail(ErrorKind::format, "{}: has the name {}, which is not UTF-8", in.file(), quote(stored));
  return name;
}

void read_metadata_entry(ByteCursor& in, TensorIndex& index) {
  const auto [entry, is_new] = index.metadata->try_emplace(read_name(in));
  if (!is_new) fail(ErrorKind::format, "{}: has the key {} twice", in.file(), quote(entry->first));
  const ValueType type = read_type(in);
  if (type == ValueType::string) return append_text(entry->second, read_string(in), false);
  if (type != ValueType::array) return append_json(entry->second, in, type);
  const std::uint64_t begin = in.position();
  skip_array(in, 0);
  index.late_metadata[entry->first] = [stored = in.since(begin)] {
    const FileProbe array{"a GGUF array", stored.size(), stored};
    ByteCursor to_check(array);
    skip_array(to_check, 0);  // the file may have changed between the two reads
    ByteCursor to_write(array);
    std::string text;
    append_array(text, to_write);
    return text;
  };
}

}  // namespace headrace::format::gguf
