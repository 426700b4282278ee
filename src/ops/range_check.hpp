// Finding out, before any target is written, whether stored values fit narrower dtypes.
#pragma once

#include <span>
#include <string>
#include <utility>

#include "headrace/load.hpp"
#include "model.hpp"

namespace headrace {

/// Throws if a named tensor holds a finite value that overflows the dtype given for it. Only the
/// tensors whose dtype has a wider range are read, on the host and in bounded memory. The options'
/// `names`, `filter` and `slices` apply, and names that the model lacks are skipped.
void check_ranges(const Model& model, std::span<const std::pair<std::string, DType>> dtypes,
                  Runtime& runtime, const LoadOptions& options);

}  // namespace headrace
