#include "codec/ans_rows.hpp"

#include <algorithm>
#include <bit>

#include "util/fork.hpp"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/ans_rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace headrace::codec::ans::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// States are below 2^31, and more instruction sets compare and convert signed lanes. The encoder
// has a table with an entry for each mask of lanes, which limits its width.
using PushLanes = hn::CappedTag<std::int32_t, 8>;
using PopLanes = hn::CappedTag<std::int32_t, 16>;

// For each mask, the shuffle that moves the mask's lanes to the top of a vector.
using Packs = std::array<std::array<std::int32_t, 8>, 256>;

Packs make_packs(std::size_t lanes) {
  Packs all{};
  for (unsigned mask = 0; mask < 1U << lanes; ++mask) {
    std::size_t top = lanes;
    for (std::size_t lane = lanes; lane-- > 0;) {
      if ((mask >> lane & 1U) != 0) all[mask][--top] = static_cast<std::int32_t>(lane);
    }
  }
  return all;
}

// For each mask of eight lanes, byte k counts the mask's lanes below lane k.
constexpr auto lanes_below = [] {
  std::array<std::uint64_t, 256> all{};
  for (unsigned mask = 0; mask < all.size(); ++mask) {
    for (unsigned lane = 0; lane < 8; ++lane)
      all[mask] |= static_cast<std::uint64_t>(std::popcount(mask % (1U << lane))) << 8 * lane;
  }
  return all;
}();

// Hands the next words of the stream to the lanes of the mask, in order.
HWY_INLINE auto take_words(hn::Mask<PopLanes> takers, const Word*& stream) {
  const PopLanes ints;
  const hn::Rebind<Word, PopLanes> words;
  const hn::Rebind<std::uint8_t, PopLanes> bytes;
  std::array<std::uint8_t, 8> bits{};
  hn::StoreMaskBits(ints, takers, bits.data());
  const std::size_t in_first_eight = hwy::PopCount(bits[0]);
  const std::array<std::uint64_t, 2> sources{
      lanes_below[bits[0]], lanes_below[bits[1]] + in_first_eight * 0x0101010101010101U};
  const auto indices =
      hn::PromoteTo(ints, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(sources.data())));
  const auto next = hn::PromoteTo(ints, hn::LoadU(words, stream));
  stream += in_first_eight + hwy::PopCount(bits[1]);
  return hn::TableLookupLanes(next, hn::IndicesFromVec(ints, indices));
}

template <class Vector>
HWY_INLINE Vector low_bits(Vector value, unsigned count) {
  return hn::And(value,
                 hn::Set(hn::DFromV<Vector>(), static_cast<std::int32_t>((1U << count) - 1)));
}

// The quotient of a state by a frequency, or one less. The quotient is below 2^20, so in floats it
// is off by less than a quarter. Adding 2^23 rounds it, and leaves it in the low bits.
HWY_INLINE auto divide_roughly(hn::Vec<PushLanes> state, hn::Vec<PushLanes> frequency) {
  const hn::Rebind<float, PushLanes> floats;
  const auto ratio = hn::Div(hn::ConvertTo(floats, state), hn::ConvertTo(floats, frequency));
  const auto rounded = hn::Add(hn::Sub(ratio, hn::Set(floats, 0.75F)), hn::Set(floats, 0x1p23F));
  return low_bits(hn::BitCast(PushLanes(), rounded), 23);
}

Word* push_rows(const Ranges& ranges, std::span<const std::uint8_t> plane, States& states,
                Word* stream) {
  const PushLanes ints;
  const hn::Rebind<Word, PushLanes> words;
  const hn::Rebind<std::uint8_t, PushLanes> bytes;
  const std::size_t lanes = hn::Lanes(ints);
  const Packs& packs = made_once([&] { return make_packs(lanes); });
  const auto entries = std::bit_cast<std::array<std::int32_t, symbols>>(ranges);
  auto own = std::bit_cast<std::array<std::int32_t, coders>>(states);
  for (const std::uint8_t* row = plane.data() + plane.size(); row != plane.data();) {
    row -= coders;
    HWY_UNROLL(8)
    for (std::size_t end = coders; end > 0; end -= lanes) {
      const std::size_t first = end - lanes;
      const auto entry =
          hn::GatherIndex(ints, entries.data(), hn::PromoteTo(ints, hn::LoadU(bytes, row + first)));
      const auto frequency = hn::ShiftRight<word_bits>(entry);
      auto state = hn::LoadU(ints, &own[first]);

      const auto keeps = hn::Lt(hn::ShiftRight<spill_shift>(state), frequency);
      std::array<std::uint8_t, 8> bits{};
      hn::StoreMaskBits(ints, keeps, bits.data());
      const unsigned spills = bits[0] ^ ((1U << lanes) - 1);
      const auto packed = hn::TableLookupLanes(low_bits(state, word_bits),
                                               hn::SetTableIndices(ints, packs[spills].data()));
      hn::StoreU(hn::DemoteTo(words, packed), words, stream - lanes);
      stream -= hwy::PopCount(spills);
      state = hn::IfThenElse(keeps, state, hn::ShiftRight<word_bits>(state));

      const auto quotient = divide_roughly(state, frequency);
      const auto rest = hn::Sub(state, hn::Mul(quotient, frequency));
      const auto carry =
          hn::IfThenZeroElse(hn::Lt(rest, frequency), hn::Sub(hn::Set(ints, slots), frequency));
      state = hn::Add(hn::Add(hn::ShiftLeft<slot_bits>(quotient), low_bits(entry, word_bits)),
                      hn::Add(rest, carry));
      hn::StoreU(state, ints, &own[first]);
    }
  }
  states = std::bit_cast<States>(own);
  return stream;
}

std::size_t pop_rows(const Ranges& ranges, std::span<std::uint8_t> plane, States& states,
                     std::span<const Word> stream) {
  // By slot: the slot's offset within its symbol's range, the symbol, and the frequency.
  constexpr unsigned symbol_shift = slot_bits;
  constexpr unsigned frequency_shift = symbol_shift + 8;
  std::array<std::int32_t, slots> entries;  // NOLINT(*-member-init): the ranges cover it
  for (unsigned symbol = 0; symbol < symbols; ++symbol) {
    const auto [start, frequency] = ranges[symbol];
    for (unsigned offset = 0; offset < frequency; ++offset) {
      entries[start + offset] = static_cast<std::int32_t>(offset | symbol << symbol_shift |
                                                          unsigned{frequency} << frequency_shift);
    }
  }

  const PopLanes ints;
  const std::size_t lanes = hn::Lanes(ints);
  auto own = std::bit_cast<std::array<std::int32_t, coders>>(states);
  const Word* in = stream.data();
  const Word* const in_end = in + stream.size();
  // The entries of many rows are kept, since narrowing them to symbols together is cheaper.
  std::array<std::int32_t, std::size_t{8} * coders> found;  // NOLINT(*-member-init)
  while (!plane.empty()) {
    const std::size_t count = std::min(plane.size(), found.size());
    for (std::size_t row = 0; row < count; row += coders) {
      if (in > in_end) return stream.size() + 1;
      // Each step is taken for the whole row, so that the CPU finds independent work nearby.
      HWY_UNROLL(8)
      for (std::size_t first = 0; first < coders; first += lanes) {
        const auto slot = low_bits(hn::LoadU(ints, &own[first]), slot_bits);
        hn::StoreU(hn::GatherIndex(ints, entries.data(), slot), ints, &found[row + first]);
      }
      HWY_UNROLL(8)
      for (std::size_t first = 0; first < coders; first += lanes) {
        const auto entry = hn::LoadU(ints, &found[row + first]);
        const auto scaled = hn::Mul(hn::ShiftRight<frequency_shift>(entry),
                                    hn::ShiftRight<slot_bits>(hn::LoadU(ints, &own[first])));
        hn::StoreU(hn::Add(scaled, low_bits(entry, slot_bits)), ints, &own[first]);
      }
      HWY_UNROLL(8)
      for (std::size_t first = 0; first < coders; first += lanes) {
        auto state = hn::LoadU(ints, &own[first]);
        const auto takes =
            hn::Eq(hn::ShiftRight<std::countr_zero(min_state)>(state), hn::Zero(ints));
        state = hn::IfThenElse(
            takes, hn::Or(hn::ShiftLeft<word_bits>(state), take_words(takes, in)), state);
        hn::StoreU(state, ints, &own[first]);
      }
    }
    std::uint8_t* const out = plane.data();
    for (std::size_t i = 0; i < count; ++i)
      out[i] = static_cast<std::uint8_t>(found[i] >> symbol_shift);
    plane = plane.subspan(count);
  }
  states = std::bit_cast<States>(own);
  return static_cast<std::size_t>(in - stream.data());
}

}  // namespace
}  // namespace headrace::codec::ans::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::codec::ans {

HWY_EXPORT(push_rows);
HWY_EXPORT(pop_rows);

Word* push_rows(const Ranges& ranges, std::span<const std::uint8_t> plane, States& states,
                Word* stream) {
  return HWY_DYNAMIC_DISPATCH(push_rows)(ranges, plane, states, stream);
}

std::size_t pop_rows(const Ranges& ranges, std::span<std::uint8_t> plane, States& states,
                     std::span<const Word> stream) {
  return HWY_DYNAMIC_DISPATCH(pop_rows)(ranges, plane, states, stream);
}

}  // namespace headrace::codec::ans
#endif
