#include "util/crc32c.hpp"

#include <isa-l/crc.h>

#include <algorithm>
#include <array>
#include <bit>

namespace headrace::inline util {
namespace {

// Entry n moves a remainder past 2^n bytes.
constexpr auto factors = [] {
  std::array<std::uint32_t, 64> all{};
  std::uint32_t factor = crc_byte_factor;
  for (std::uint32_t& each : all) {
    each = factor;
    factor = crc_multiply(factor, factor);
  }
  return all;
}();

}  // namespace

std::uint32_t crc_remainder(std::span<const std::byte> bytes) {
  constexpr std::size_t max_size = std::size_t{1} << 30U;  // ISA-L counts in an int
  std::uint32_t remainder = 0;
  while (!bytes.empty()) {
    const std::size_t size = std::min(bytes.size(), max_size);
    remainder = crc32_iscsi(reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data())),
                            static_cast<int>(size), remainder);
    bytes = bytes.subspan(size);
  }
  return remainder;
}

std::uint32_t crc_move_past(std::uint32_t remainder, std::uint64_t bytes) {
  for (; bytes != 0; bytes &= bytes - 1) {
    remainder =
        crc_multiply(remainder, factors.at(static_cast<std::size_t>(std::countr_zero(bytes))));
  }
  return remainder;
}

std::uint32_t crc_finish(std::uint32_t remainder, std::uint64_t size) {
  return ~(remainder ^ crc_move_past(~0U, size));
}

}  // namespace headrace::inline util
