#pragma once

#include <span>
#include <vector>

#include "device.hpp"
#include "headrace/load.hpp"

namespace headrace {

struct Allocated {
  std::vector<Tensor> tensors;
  bool is_lent = false;  ///< The memory is the allocator's.
};

/// New tensors from the allocator, if there is one and it takes that on; else from the device.
/// Throws std::bad_alloc when full.
Allocated allocate_tensors(std::span<const TensorInfo> wanted, Allocator* allocator,
                           Device& device);

}  // namespace headrace
