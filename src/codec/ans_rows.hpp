// The inner loops of the codec `ans` on the CPU, which code whole rows with the widest vectors that
// this CPU has. ans.hpp defines the terms.
#pragma once

#include <cstddef>

#include "codec/ans.hpp"

namespace headrace::codec::ans {

using States = std::array<std::uint32_t, coders>;

/// The loops may read, or overwrite, this many words beyond those that they use.
inline constexpr unsigned spare_words = 2 * coders;

/// Pushes the rows of `plane`, last row first, and writes words downwards from `stream`. Returns
/// the new start of the stream.
Word* push_rows(const Ranges& ranges, std::span<const std::uint8_t> plane, States& states,
                Word* stream);

/// Pops rows into `plane`, and returns the words that it used. If those are more than the stream
/// has, it stopped early.
std::size_t pop_rows(const Ranges& ranges, std::span<std::uint8_t> plane, States& states,
                     std::span<const Word> stream);

}  // namespace headrace::codec::ans
