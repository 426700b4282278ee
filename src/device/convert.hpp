// Floating-point conversion, compiled for the host and for the GPU so that the two agree.
//
// It rounds as PyTorch 2.16 does: once, to nearest, ties to even. F8_E4M3 saturates, the FNUZ types
// overflow to NaN, and the rest to infinity.
#pragma once

#include <cstdint>
#include <cstring>

#include "headrace/dtype.hpp"
#include "util/arithmetic.hpp"

namespace headrace::device {

template <class To, class From>
HEADRACE_PORTABLE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline constexpr std::uint32_t f32_infinity = 0x7f800000;
inline constexpr std::uint32_t f32_nan = 0x7fc00000;

// Each format has its storage type, Bits, and converts that to and from float.

template <class T>
struct NativeFloat {
  using Bits = T;
  static HEADRACE_PORTABLE float decode(T value) { return static_cast<float>(value); }
  static HEADRACE_PORTABLE T encode(float value) { return value; }
};

/// F64 on its way to a type narrower than float. An inexact value gets an odd last bit, so that the
/// second rounding cannot take it for a tie.
struct StickyDouble {
  using Bits = double;
  static HEADRACE_PORTABLE float decode(double value) {
    const auto nearest = static_cast<float>(value);
    const bool too_far = value < 0 ? nearest < value : nearest > value;
    const bool inexact = nearest != value;
    return same_bits<float>((same_bits<std::uint32_t>(nearest) - too_far) | inexact);
  }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static HEADRACE_PORTABLE float decode(Bits bits) {
    return same_bits<float>(std::uint32_t{bits} << 16U);
  }
  static HEADRACE_PORTABLE Bits encode(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    const std::uint32_t rounded = bits + 0x7fff + (bits >> 16U & 1U);
    return static_cast<Bits>(((bits & 0x7fffffffU) > f32_infinity ? f32_nan : rounded) >> 16U);
  }
};

/// F8_E8M0, which is only an exponent. It can be converted from, but not to.
struct Exponent8 {
  using Bits = std::uint8_t;
  static HEADRACE_PORTABLE float decode(Bits bits) {
    if (bits == 0) return 0x1p-127F;
    return same_bits<float>(bits == 0xff ? f32_nan : std::uint32_t{bits} << 23U);
  }
};

/// Which codes of a small format stand for infinity and NaN.
enum class Specials : std::uint8_t {
  ieee,           ///< The top exponent holds infinity and the NaNs.
  top_nan,        ///< No infinity; all ones is NaN.
  negative_zero,  ///< No infinity; what would be -0 is NaN.
};

template <class T, unsigned Mantissa, unsigned Bias, Specials Kind>
struct SmallFloat {
  using Bits = T;
  static constexpr unsigned sign_shift = 32 - 8 * sizeof(T);
  static constexpr unsigned dropped = 23 - Mantissa;
  static constexpr std::uint32_t sign = 0x80000000U >> sign_shift;
  static constexpr std::uint32_t infinity = (sign - 1) >> Mantissa << Mantissa;
  static constexpr std::uint32_t rebias = (127 - Bias) << 23U;
  // The float whose last place is this format's smallest step.
  static constexpr std::uint32_t subnormal_base = rebias + ((dropped + 1) << 23U);

  static HEADRACE_PORTABLE float decode(Bits bits) {
    const std::uint32_t magnitude = bits & (sign - 1);
    std::uint32_t out = (magnitude << dropped) + rebias;
    if (magnitude < (1U << Mantissa)) {
      out = same_bits<std::uint32_t>(same_bits<float>(subnormal_base + magnitude) -
                                     same_bits<float>(subnormal_base));
    }
    if (Kind == Specials::ieee && magnitude >= infinity) out |= f32_infinity;
    if (Kind == Specials::top_nan && magnitude == sign - 1) out = f32_nan;
    if (Kind == Specials::negative_zero && bits == sign) out = f32_nan;
    return same_bits<float>(out | (bits & sign) << sign_shift);
  }

  static HEADRACE_PORTABLE Bits encode(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffffU;
    const std::uint32_t half = (1U << (dropped - 1)) - 1 + (magnitude >> dropped & 1U);
    std::uint32_t out = (magnitude - rebias + half) >> dropped;
    if (magnitude < rebias + (1U << 23U)) {
      const float sum = same_bits<float>(magnitude) + same_bits<float>(subnormal_base);
      out = same_bits<std::uint32_t>(sum) - subnormal_base;
    }
    if constexpr (Kind == Specials::negative_zero) {
      if (out >= sign) return sign;
      if (out == 0) return 0;
    } else {
      constexpr std::uint32_t overflow = Kind == Specials::ieee ? infinity : sign - 2;
      out = out > overflow ? overflow : out;
      if (magnitude > f32_infinity) out = sign - 1;
    }
    return static_cast<Bits>(out | (bits >> sign_shift & sign));
  }
};

/// If values can be converted to the dtype, calls `visit` with its format and returns true.
template <class Visit>
HEADRACE_PORTABLE bool visit_cast_target(DType dtype, Visit visit) {
  using std::uint8_t;
  switch (dtype) {
    case DType::f64:
      visit(NativeFloat<double>{});
      return true;
    case DType::f32:
      visit(NativeFloat<float>{});
      return true;
    case DType::bf16:
      visit(BFloat16{});
      return true;
    case DType::f16:
      visit(SmallFloat<std::uint16_t, 10, 15, Specials::ieee>{});
      return true;
    case DType::f8_e5m2:
      visit(SmallFloat<uint8_t, 2, 15, Specials::ieee>{});
      return true;
    case DType::f8_e4m3:
      visit(SmallFloat<uint8_t, 3, 7, Specials::top_nan>{});
      return true;
    case DType::f8_e5m2fnuz:
      visit(SmallFloat<uint8_t, 2, 16, Specials::negative_zero>{});
      return true;
    case DType::f8_e4m3fnuz:
      visit(SmallFloat<uint8_t, 3, 8, Specials::negative_zero>{});
      return true;
    default:
      return false;
  }
}

/// Like `visit_cast_target`, for a dtype that is being converted from, to the dtype `to`.
template <class Visit>
HEADRACE_PORTABLE bool visit_cast_source(DType dtype, DType to, Visit visit) {
  if (dtype == DType::f8_e8m0) {
    visit(Exponent8{});
    return true;
  }
  if (dtype == DType::f64 && to != DType::f32) {
    visit(StickyDouble{});
    return true;
  }
  return visit_cast_target(dtype, visit);
}

HEADRACE_PORTABLE bool is_cast_source(DType dtype) {
  return visit_cast_source(dtype, DType::f32, [](auto /*format*/) {});
}

HEADRACE_PORTABLE bool is_cast_target(DType dtype) {
  return visit_cast_target(dtype, [](auto /*format*/) {});
}

}  // namespace headrace::device
