#pragma once

#include <cstddef>
#include <cstdint>

#include "planes.hpp"
#include "transform.hpp"

namespace headrace {

/// Elements of one frame that a device merges from their planes, converts, and stores end to end.
/// With several planes, an element has a byte in each. With one, it lies there whole.
struct MergeRun {
  const std::byte* planes[most_planes]{};  // NOLINT(*-avoid-c-arrays): kernels read it
  std::byte* target = nullptr;
  std::uint32_t count = 0;
  std::uint32_t plane_count = 1;
  Element element;
  OverflowFlag* overflow = nullptr;  ///< Null if overflow is allowed.
};

}  // namespace headrace
