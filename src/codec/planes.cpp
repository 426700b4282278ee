#include "codec/planes.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace headrace::codec {
namespace {

template <class Word>
void split(const std::byte* __restrict numbers, std::size_t size, std::byte* __restrict out) {
  for (std::size_t i = 0; i < size; ++i) {
    Word word;
    std::memcpy(&word, numbers + i * sizeof word, sizeof word);
    word = std::rotl(word, 1);
    for (std::size_t k = 0; k < sizeof word; ++k)
      out[k * size + i] = static_cast<std::byte>(word >> 8 * k);
  }
}

// The starts come by value, so that the compiler knows that no store changes them.
template <class Word>
void merge(PlaneStarts planes, std::size_t size, std::byte* __restrict numbers) {
  for (std::size_t i = 0; i < size; ++i) {
    Word word = 0;
    for (std::size_t k = 0; k < sizeof word; ++k)
      word |= static_cast<Word>(static_cast<Word>(planes[k][i]) << 8 * k);
    word = static_cast<Word>(word >> 1U | word << (8 * sizeof word - 1));
    std::memcpy(numbers + i * sizeof word, &word, sizeof word);
  }
}

}  // namespace

unsigned planes_of(DType dtype, Codec codec) {
  switch (dtype) {
    case DType::f16:
    case DType::bf16:
      return 2;
    case DType::f32:
    case DType::c64:
      return 4;
    case DType::f64:
      return 8;
    default:
      return codec == Codec::ans ? std::max(1U, bit_width(dtype) / 8) : 1;
  }
}

void split_planes(std::span<const std::byte> numbers, unsigned count, std::byte* out) {
  const std::size_t size = numbers.size() / count;
  if (count == 2) return split<std::uint16_t>(numbers.data(), size, out);
  if (count == 4) return split<std::uint32_t>(numbers.data(), size, out);
  split<std::uint64_t>(numbers.data(), size, out);
}

void merge_planes(const PlaneStarts& planes, unsigned count, std::span<std::byte> numbers) {
  const std::size_t size = numbers.size() / count;
  if (count == 2) return merge<std::uint16_t>(planes, size, numbers.data());
  if (count == 4) return merge<std::uint32_t>(planes, size, numbers.data());
  merge<std::uint64_t>(planes, size, numbers.data());
}

}  // namespace headrace::codec
