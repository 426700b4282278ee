// Detects conversions that overflow: a finite value that is too large for the target's dtype.
// Compiled for the host and for the GPU.
#pragma once

#include <cfloat>

#include "device/convert.hpp"

namespace headrace::device {

/// The smallest magnitude that rounds to more than the largest finite value of a floating-point
/// dtype.
HEADRACE_PORTABLE double overflow_limit(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return 0x1.ffffffp127;
    case DType::bf16:
      return 0x1.ffp127;
    case DType::f8_e8m0:
      return 0x1.8p127;
    case DType::f16:
      return 65520;
    case DType::f8_e5m2:
    case DType::f8_e5m2fnuz:
      return 61440;
    case DType::f8_e4m3:
      return 0x1.d00002p8;  // the float after 464, which itself rounds down to 448
    case DType::f8_e4m3fnuz:
      return 248;
    default:
      return DBL_MAX;
  }
}

/// Whether some finite value of the floating-point dtype `from` overflows in `to`.
HEADRACE_PORTABLE bool can_overflow(DType from, DType to) {
  return overflow_limit(from) > overflow_limit(to);
}

/// Whether a stored element is finite and at least `limit` in magnitude. `Format` is one of the
/// formats of convert.hpp, and `limit` is the target's `overflow_limit`.
template <class Format>
HEADRACE_PORTABLE bool overflows(typename Format::Bits bits, double limit) {
  if constexpr (sizeof bits == sizeof(double)) {
    const double magnitude = bits < 0 ? -bits : bits;
    return magnitude >= limit && magnitude <= DBL_MAX;
  } else {
    const std::uint32_t magnitude = same_bits<std::uint32_t>(Format::decode(bits)) & 0x7fffffffU;
    const auto min_bits =
        limit > FLT_MAX ? f32_infinity : same_bits<std::uint32_t>(static_cast<float>(limit));
    return magnitude - min_bits < f32_infinity - min_bits;
  }
}

}  // namespace headrace::device
