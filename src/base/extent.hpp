#pragma once

#include <cstdint>

namespace headrace {

/// A range of a stored object.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  std::uint64_t end() const { return offset + size; }
};

}  // namespace headrace
