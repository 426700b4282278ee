// Splits floats into *planes*, which compress better: plane k holds byte k of every float. Each
// float is first rotated left by one bit, so that its exponent begins its top byte.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "headrace/dtype.hpp"
#include "util/arithmetic.hpp"

namespace headrace::codec {

inline constexpr unsigned max_planes = 8;

/// The planes of a dtype: the bytes in a float of 16 bits or more, or in each half of a complex
/// number. Any other dtype has one.
unsigned planes_of(DType dtype);

/// `count` is 2, 4 or 8. The planes lie end to end in `out`, which overlaps nothing.
void split_planes(std::span<const std::byte> floats, unsigned count, std::byte* out);

/// Reassembles float `i` from as many planes as it has bytes.
template <class Word>
HEADRACE_PORTABLE Word merge_word(const std::byte* const* planes, std::size_t i) {
  Word word = 0;
  for (std::size_t k = 0; k < sizeof word; ++k)
    word |= static_cast<Word>(static_cast<Word>(planes[k][i]) << 8 * k);
  return static_cast<Word>(word >> 1U | word << (8 * sizeof word - 1));
}

using PlaneStarts = std::array<const std::byte*, max_planes>;
void merge_planes(const PlaneStarts& planes, unsigned count, std::span<std::byte> floats);

}  // namespace headrace::codec
