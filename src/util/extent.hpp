#pragma once

#include <cstdint>

namespace headrace::inline util {

/// A range of bytes in a file.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  constexpr std::uint64_t end() const { return offset + size; }
};

/// Whether a transfer reads from storage or writes to it.
enum class Direction : std::uint8_t { read, write };

constexpr const char* verb(Direction direction) {
  return direction == Direction::read ? "read" : "write";
}

}  // namespace headrace::inline util
