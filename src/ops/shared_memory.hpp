// Targets that share memory: tied weights, or a fused tensor and views of it.
#pragma once

#include <cstdint>
#include <span>

#include "selection.hpp"

namespace headrace {

/// A part of a stored tensor, and the target that it fits. The target is not empty.
struct Assignment {
  Part part;
  const Tensor* target = nullptr;
};

/// Throws unless, wherever targets share memory, their tensors would write the same bytes there.
/// It writes to no target. Unless checksums show them to be equal, such tensors are read to the
/// host, a few MiB at a time. Returns the number of bytes that this read from storage.
std::uint64_t check_shared_memory(const Model& model, std::span<const Assignment> assignments,
                                  Runtime& runtime);

}  // namespace headrace
