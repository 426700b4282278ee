// The folder of a run on disk: its steps, their shards on other drives, and what crashes leave.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "headrace/checkpoints.hpp"
#include "writer.hpp"

namespace headrace {

enum class Steps : std::uint8_t {
  committed,       ///< They have a manifest.
  ever_committed,  ///< Or they have lost it, other than to a save.
};

/// In order. None where the folder does not exist.
std::vector<std::uint64_t> steps_in(const std::filesystem::path& run,
                                    Steps which = Steps::committed);

/// Writes a step and commits it, and then drops those that are not kept.
void publish_step(const std::filesystem::path& run, const CheckpointOptions& options,
                  std::uint64_t step, const Metadata& metadata,
                  const std::vector<Outgoing>& tensors, const WriteContext& context);

}  // namespace headrace
