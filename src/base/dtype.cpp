#include "headrace/dtype.hpp"

#include <array>

namespace headrace {
namespace {

struct Row {
  std::string_view name;
  unsigned bits;
};

// In the order of the enumeration.
constexpr std::array<Row, static_cast<std::size_t>(DType::c64) + 1> rows{{
    {"BOOL", 8},        {"U8", 8},      {"I8", 8},      {"U16", 16},    {"I16", 16},
    {"U32", 32},        {"I32", 32},    {"U64", 64},    {"I64", 64},    {"F4", 4},
    {"F6_E2M3", 6},     {"F6_E3M2", 6}, {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F16", 16},    {"BF16", 16},   {"F32", 32},
    {"F64", 64},        {"C64", 64},
}};

}  // namespace

std::string_view to_string(DType dtype) { return rows.at(static_cast<std::size_t>(dtype)).name; }

unsigned bit_width(DType dtype) { return rows.at(static_cast<std::size_t>(dtype)).bits; }

std::optional<DType> find_dtype(std::string_view name) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows.at(i).name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace headrace
