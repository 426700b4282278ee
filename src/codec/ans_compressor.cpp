#include "codec/ans_compressor.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "codec/ans_rows.hpp"
#include "codec/frame.hpp"

namespace headrace::codec {
namespace ans {
namespace {

Counts count_symbols(std::span<const std::uint8_t> plane) {
  // Neighbours are often equal, and one counter would make each wait for the one before.
  constexpr std::size_t ways = 8;
  std::array<Counts, ways> partial{};
  for (; plane.size() >= ways; plane = plane.subspan(ways)) {
    for (std::size_t way = 0; way < ways; ++way) ++partial[way][plane[way]];
  }
  Counts counts{};
  for (const std::uint8_t symbol : plane) ++counts[symbol];
  for (const Counts& each : partial)
    std::ranges::transform(counts, each, counts.begin(), std::plus());
  return counts;
}

class AnsCompressor final : public Compressor {
 public:
  std::size_t compress(std::span<const std::byte> block, Content /*content*/,
                       std::span<std::byte> out) override {
    const std::span plane(reinterpret_cast<const std::uint8_t*>(block.data()), block.size());
    Ranges ranges;
    const unsigned table_words =
        fit_ranges(count_symbols(plane), static_cast<std::uint32_t>(plane.size()), ranges);
    States states;
    states.fill(min_state);
    Word* const end = words_.data() + words_.size();
    Word* begin = end;
    const std::size_t in_rows = align_down(plane.size(), coders);
    for (std::size_t i = plane.size(); i-- > in_rows;) {
      std::uint32_t& state = states[i % coders];
      if (must_spill(state, ranges[plane[i]])) {
        *--begin = static_cast<Word>(state);
        state >>= word_bits;
      }
      state = push_symbol(state, ranges[plane[i]]);
    }
    begin = push_rows(ranges, plane.first(in_rows), states, begin) - state_words;
    for (unsigned coder = 0; coder < coders; ++coder) write_state(states[coder], coder, begin);
    begin -= table_words;
    write_table(ranges, begin);
    const auto coded = std::as_bytes(std::span(begin, end));
    if (coded.size() > out.size()) return 0;
    std::ranges::copy(coded, out.begin());
    return coded.size();
  }

  bool decompress(std::span<const std::byte> block, std::span<std::byte> out) override {
    if (block.size() % sizeof(Word) != 0) return false;
    std::memcpy(words_.data(), block.data(), block.size());  // the copy has spare words after it
    std::span<const Word> rest = std::span(words_).first(block.size() / sizeof(Word));
    Ranges ranges;
    const unsigned table_words = read_table(rest, ranges);
    if (table_words == 0 || rest.size() < table_words + state_words) return false;
    States states;
    for (unsigned coder = 0; coder < coders; ++coder)
      states[coder] = read_state(coder, &rest[table_words]);
    if (!std::ranges::all_of(states, is_state)) return false;
    rest = rest.subspan(table_words + state_words);

    const std::span plane(reinterpret_cast<std::uint8_t*>(out.data()), out.size());
    const std::size_t in_rows = align_down(plane.size(), coders);
    std::size_t used = pop_rows(ranges, plane.first(in_rows), states, rest);
    for (std::size_t i = in_rows; i < plane.size(); ++i) {
      std::uint32_t& state = states[i % coders];
      const Range* range = std::ranges::upper_bound(ranges, state % slots, {}, &Range::start) - 1;
      plane[i] = static_cast<std::uint8_t>(range - ranges.data());
      state = pop_symbol(state, *range);
      if (state >= min_state) continue;
      if (used >= rest.size()) return false;
      state = state << word_bits | rest[used++];
    }
    return used == rest.size() && std::ranges::count(states, min_state) == coders;
  }

 private:
  // No symbol adds more than one word to the stream.
  std::vector<Word> words_ =
      std::vector<Word>(spare_words + max_table_words + state_words + frame_size);
};

}  // namespace
}  // namespace ans

std::unique_ptr<Compressor> make_ans() { return std::make_unique<ans::AnsCompressor>(); }

}  // namespace headrace::codec
