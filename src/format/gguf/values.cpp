#include "format/gguf/values.hpp"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>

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

// Appends text as UTF-8. With `is_json`, it also escapes what a JSON string cannot hold.
void append_text(std::string& out, std::string_view text, bool is_json) {
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, length] = first_code_point(text.substr(at));
    if (length > 0 && !(is_json && (code < ' ' || code == '"' || code == '\\'))) {
      at += length;
      continue;
    }
    out.append(text.substr(0, at));
    out += fmt::format("\\u{:04x}",
                       length > 0 ? code : 0xdc00U + static_cast<unsigned char>(text[at]));
    text.remove_prefix(at + 1);
    at = 0;
  }
  out.append(text);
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

void append_json(std::string& out, ByteCursor& in, ValueType type, int depth);

void append_array(std::string& out, ByteCursor& in, int depth) {
  if (depth == max_array_depth)
    fail(ErrorKind::format, "{}: nests arrays deeper than {} levels", in.file(), max_array_depth);
  const ValueType type = read_type(in);
  const auto count = in.number<std::uint64_t>();
  out += '[';
  for (std::uint64_t i = 0; i < count; ++i) {
    if (i > 0) out += ',';
    append_json(out, in, type, depth + 1);
  }
  out += ']';
}

void append_json(std::string& out, ByteCursor& in, ValueType type, int depth) {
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
      return append_array(out, in, depth);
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

std::string read_value(ByteCursor& in) {
  std::string text;
  const ValueType type = read_type(in);
  type == ValueType::string ? append_text(text, read_string(in), false)
                            : append_json(text, in, type, 0);
  return text;
}

}  // namespace headrace::format::gguf
