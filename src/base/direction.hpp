#pragma once

#include <cstdint>

namespace headrace {

/// As storage sees it.
enum class Direction : std::uint8_t { read, write };

constexpr const char* verb(Direction direction) {
  return direction == Direction::read ? "read" : "write";
}

}  // namespace headrace
