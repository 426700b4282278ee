#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace headrace {

/// The element types of safetensors.
enum class DType : std::uint8_t {
  boolean,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f4,
  f6_e2m3,
  f6_e3m2,
  f8_e4m3,
  f8_e5m2,
  f8_e4m3fnuz,
  f8_e5m2fnuz,
  f8_e8m0,
  f16,
  bf16,
  f32,
  f64,
  c64,
};

/// The name that safetensors uses, such as "BF16".
std::string_view to_string(DType dtype);
/// The dtype with that name in safetensors. Unset if there is none.
std::optional<DType> find_dtype(std::string_view name);

/// The bits in one element. F4 and F6 are sub-byte types, stored with no padding.
unsigned bit_width(DType dtype);

}  // namespace headrace
