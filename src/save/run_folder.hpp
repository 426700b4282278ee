// Saving a step to the folder of a run, on a drive or in a bucket.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "draft.hpp"
#include "headrace/checkpoints.hpp"
#include "step_sweep.hpp"

namespace headrace {

/// Writes a step and commits it, and then drops those that are not kept.
void publish_step(const std::filesystem::path& run, const CheckpointOptions& options,
                  std::uint64_t step, const Metadata& metadata,
                  const std::vector<Outgoing>& tensors, const WriteContext& context);

}  // namespace headrace
