// CRC32C, and the arithmetic that combines the checksums of adjacent ranges.
//
// A word stands for a polynomial whose highest bit is x^0. The *remainder* of some bytes is their
// CRC without the initial and the final inversion. It is linear: the remainder of a block is the
// XOR of the remainders of its ranges, each moved past the bytes that follow it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "util/arithmetic.hpp"

namespace headrace::inline util {

HEADRACE_PORTABLE constexpr std::uint32_t crc_times_x(std::uint32_t value) {
  return value >> 1U ^ (0x82f63b78U & (0U - (value & 1U)));
}

HEADRACE_PORTABLE constexpr std::uint32_t crc_multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (int bit = 0; bit < 32; ++bit, a <<= 1U, b = crc_times_x(b)) product ^= b & (0U - (a >> 31U));
  return product;
}

/// The factor that moves a remainder past one byte: x^8.
inline constexpr std::uint32_t crc_byte_factor = 0x80000000U >> 8U;

std::uint32_t crc_remainder(std::span<const std::byte> bytes);
std::uint32_t crc_move_past(std::uint32_t remainder, std::uint64_t bytes);
/// The CRC32C of `size` bytes that have this remainder.
std::uint32_t crc_finish(std::uint32_t remainder, std::uint64_t size);

inline std::uint32_t crc32c(std::span<const std::byte> bytes) {
  return crc_finish(crc_remainder(bytes), bytes.size());
}

}  // namespace headrace::inline util
