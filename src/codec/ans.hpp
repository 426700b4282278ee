// The rules of the codec `ans`, which the CPU's coder and the GPU's share so that they agree on
// every byte. docs/formats.md specifies the format.
//
// A *block* is one coded plane: 16-bit words that hold a table, the states of 64 interleaved rANS
// coders, and a stream. Symbol i of the plane belongs to coder i % 64, so a *row* of 64 symbols is
// coded at once by the lanes of a few vectors, or of a warp. The table gives each symbol a *range*
// of the 2048 *slots*, in proportion to how often the symbol occurs.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace headrace::codec::ans {

using Word = std::uint16_t;

inline constexpr unsigned word_bits = 16;
inline constexpr unsigned coders = 64;
inline constexpr unsigned symbols = 256;
inline constexpr unsigned slot_bits = 11;
inline constexpr unsigned slots = 1U << slot_bits;
/// A state is at least this, and below 2^31. The encoder starts from it, and the decoder ends at
/// it.
inline constexpr std::uint32_t min_state = 1U << 15U;
/// Before it codes a symbol, a state of at least frequency << this gives a word to the stream.
inline constexpr unsigned spill_shift = 31 - slot_bits;

inline constexpr unsigned bitmap_words = symbols / word_bits;
inline constexpr unsigned state_words = 2 * coders;
inline constexpr unsigned max_table_words = bitmap_words + symbols;

struct alignas(std::uint32_t) Range {
  Word start;
  Word frequency;
};
using Ranges = std::array<Range, symbols>;
using Counts = std::array<std::uint32_t, symbols>;

/// Fits the ranges to the counts of a plane of `total` symbols, and returns the table's words.
/// Each symbol that occurs gets one slot. The other slots are shared in proportion to what each
/// symbol deserves beyond one.
constexpr unsigned fit_ranges(const Counts& counts, std::uint32_t total, Ranges& ranges) {
  const auto claim_of = [total](std::uint32_t count) {
    return count * slots > total ? count * slots - total : 0;
  };
  unsigned present = 0;
  std::uint64_t claims = 0;
  for (const std::uint32_t count : counts) {
    present += count > 0 ? 1 : 0;
    claims += claim_of(count);
  }
  std::uint64_t claimed = 0;
  unsigned seen = 0;
  Word end = 0;
  for (unsigned symbol = 0; symbol < symbols; ++symbol) {
    const Word start = end;
    if (counts[symbol] > 0) {
      claimed += claim_of(counts[symbol]);
      end = static_cast<Word>(++seen + (claimed * (slots - present) + claims / 2) / claims);
    }
    ranges[symbol] = {start, static_cast<Word>(end - start)};
  }
  return bitmap_words + present;
}

constexpr void write_table(const Ranges& ranges, Word* block) {
  Word* frequency = block + bitmap_words;
  for (unsigned i = 0; i < bitmap_words; ++i) {
    unsigned bits = 0;
    for (unsigned bit = 0; bit < word_bits; ++bit) {
      const Range range = ranges[i * word_bits + bit];
      if (range.frequency == 0) continue;
      bits |= 1U << bit;
      *frequency++ = range.frequency;
    }
    block[i] = static_cast<Word>(bits);
  }
}

/// Returns the table's words, or 0 unless the ranges cover the slots exactly.
constexpr unsigned read_table(std::span<const Word> block, Ranges& ranges) {
  if (block.size() < bitmap_words) return 0;
  unsigned used = bitmap_words;
  unsigned end = 0;
  for (unsigned symbol = 0; symbol < symbols; ++symbol) {
    Word frequency = 0;
    if ((block[symbol / word_bits] >> symbol % word_bits & 1U) != 0) {
      if (used == block.size() || block[used] == 0) return 0;
      frequency = block[used++];
    }
    ranges[symbol] = {static_cast<Word>(end), frequency};
    end += frequency;
  }
  return end == slots ? used : 0;
}

constexpr void write_state(std::uint32_t state, unsigned coder, Word* states) {
  states[std::size_t{2} * coder] = static_cast<Word>(state);
  states[std::size_t{2} * coder + 1] = static_cast<Word>(state >> word_bits);
}

constexpr std::uint32_t read_state(unsigned coder, const Word* states) {
  return states[std::size_t{2} * coder] | std::uint32_t{states[std::size_t{2} * coder + 1]}
                                              << word_bits;
}

constexpr bool is_state(std::uint32_t state) { return state >= min_state && state >> 31U == 0; }

constexpr bool must_spill(std::uint32_t state, Range range) {
  return state >> spill_shift >= range.frequency;
}

/// The state with one more symbol in it. The state must have spilled, if it had to.
constexpr std::uint32_t push_symbol(std::uint32_t state, Range range) {
  return (state / range.frequency << slot_bits) + state % range.frequency + range.start;
}

/// The state without its last symbol, whose range holds the slot `state % slots`. A result below
/// `min_state` must take a word from the stream.
constexpr std::uint32_t pop_symbol(std::uint32_t state, Range range) {
  return range.frequency * (state >> slot_bits) + state % slots - range.start;
}

}  // namespace headrace::codec::ans
