#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "handles.hpp"
#include "system.hpp"

namespace headrace {

/// Host memory that is fit for DMA. It costs nothing until it is touched, and a forked child does
/// not have it. It is empty if it could not be reserved.
class StagingMemory {
 public:
  StagingMemory() = default;
  StagingMemory(std::uint64_t size, const std::optional<NumaNode>& numa);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  Mapping mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace headrace
