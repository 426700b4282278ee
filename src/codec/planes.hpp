// Splits numbers into *planes*, which compress better: plane k holds byte k of every number. Each
// number is first rotated left by one bit, so that a float's exponent begins its top byte.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "headrace/codec.hpp"
#include "headrace/dtype.hpp"

namespace headrace::codec {

inline constexpr unsigned max_planes = 8;

/// The planes of a dtype: the bytes in a float of 16 bits or more, or in each half of a complex
/// number. `ans` finds no repeats, and so splits integers too. Any other dtype has one plane.
unsigned planes_of(DType dtype, Codec codec);

/// `count` is 2, 4 or 8. The planes lie end to end in `out`, which overlaps nothing.
void split_planes(std::span<const std::byte> numbers, unsigned count, std::byte* out);

using PlaneStarts = std::array<const std::byte*, max_planes>;
void merge_planes(const PlaneStarts& planes, unsigned count, std::span<std::byte> numbers);

}  // namespace headrace::codec
