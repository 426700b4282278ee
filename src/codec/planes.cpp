#include "codec/planes.hpp"

#include <bit>
#include <cstdint>
#include <cstring>

namespace headrace::codec {
namespace {

template <class Word>
void split(const std::byte* __restrict floats, std::size_t size, std::byte* __restrict out) {
  for (std::size_t i = 0; i < size; ++i) {
    Word word;
    std::memcpy(&word, floats + i * sizeof word, sizeof word);
    word = std::rotl(word, 1);
    for (std::size_t k = 0; k < sizeof word; ++k)
      out[k * size + i] = static_cast<std::byte>(word >> 8 * k);
  }
}

// The starts come by value, so that the compiler knows that no store changes them.
template <class Word>
void merge(PlaneStarts planes, std::size_t size, std::byte* __restrict floats) {
  for (std::size_t i = 0; i < size; ++i) {
    const auto word = merge_word<Word>(planes.data(), i);
    std::memcpy(floats + i * sizeof word, &word, sizeof word);
  }
}

}  // namespace

unsigned planes_of(DType dtype) {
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
      return 1;
  }
}

void split_planes(std::span<const std::byte> floats, unsigned count, std::byte* out) {
  const std::size_t size = floats.size() / count;
  if (count == 2) return split<std::uint16_t>(floats.data(), size, out);
  if (count == 4) return split<std::uint32_t>(floats.data(), size, out);
  split<std::uint64_t>(floats.data(), size, out);
}

void merge_planes(const PlaneStarts& planes, unsigned count, std::span<std::byte> floats) {
  const std::size_t size = floats.size() / count;
  if (count == 2) return merge<std::uint16_t>(planes, size, floats.data());
  if (count == 4) return merge<std::uint32_t>(planes, size, floats.data());
  merge<std::uint64_t>(planes, size, floats.data());
}

}  // namespace headrace::codec
