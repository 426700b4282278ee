// Checking targets that share memory: tied weights, or a fused tensor and views of it.
#pragma once

#include <cstdint>
#include <span>

#include "model/selection.hpp"

namespace headrace::model {

/// Stored elements, and the target that they fit. The target is not empty.
struct Assignment {
  Subtensor subtensor;
  const Tensor* target = nullptr;
};

/// Throws unless, wherever targets share memory, their tensors would write the same bytes there.
/// It writes to no target. Unless checksums show them to be equal, such tensors are read to the
/// host, a few MiB at a time. Returns the number of bytes that this read from storage.
std::uint64_t check_shared_memory(const ModelReader& model,
                                  std::span<const Assignment> assignments);

}  // namespace headrace::model
