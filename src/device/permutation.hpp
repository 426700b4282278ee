// Seeded permutations that take no memory. Saved states of datasets depend on every bit of their
// results.
#pragma once

#include <cstdint>

#include "util/arithmetic.hpp"

namespace headrace::device {

/// Output `number` of SplitMix64, from the state `key`.
HEADRACE_PORTABLE std::uint64_t draw(std::uint64_t key, std::uint64_t number) {
  std::uint64_t bits = key + (number + 1) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ bits >> 30U) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27U) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31U;
}

/// A Feistel network: a permutation of a range of numbers that is up to four times `size`, or 64.
struct Feistel {
  HEADRACE_PORTABLE Feistel(std::uint64_t size, std::uint64_t its_key) : key(its_key) {
    while (half < 32 && (size - 1) >> 2 * half != 0) ++half;
  }

  HEADRACE_PORTABLE std::uint64_t operator()(std::uint64_t index) const {
    constexpr std::uint64_t rounds = 6;
    const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const std::uint64_t low = index & mask;
      index = low << half | ((index >> half ^ draw(key, low * rounds + round)) & mask);
    }
    return index;
  }

  std::uint64_t key;
  unsigned half = 3;  ///< Of the bits of a number. Fewer would favour some orders.
};

/// The image of `index` under a permutation of the numbers below `size`. It is a Feistel network,
/// applied until the result is below `size` (cycle walking).
HEADRACE_PORTABLE std::uint64_t permuted(std::uint64_t index, std::uint64_t size,
                                         std::uint64_t key) {
  if (size < 2) return index;
  const Feistel network(size, key);
  do {
    index = network(index);
  } while (index >= size);
  return index;
}

/// Shuffles the positions within each window of `window` positions. The last window may be short.
struct WindowShuffle {
  std::uint64_t size = 0;
  std::uint64_t window = 1;
  std::uint64_t key = 0;

  HEADRACE_PORTABLE std::uint64_t source_of(std::uint64_t position) const {
    if (window == 1) return position;
    const std::uint64_t number = position / window;
    const std::uint64_t begin = number * window;
    const std::uint64_t count = size - begin < window ? size - begin : window;
    return begin + permuted(position - begin, count, draw(key, number));
  }
};

}  // namespace headrace::device
