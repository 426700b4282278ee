// The folder of a run on disk or in a bucket: its steps, their shards on other drives, and what
// crashes leave.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "draft.hpp"
#include "headrace/checkpoints.hpp"

namespace headrace {

enum class Steps : std::uint8_t {
  committed,       ///< They have a manifest.
  ever_committed,  ///< Or they have lost it, other than to a save. A bucket cannot tell.
};

/// In order. None where the folder does not exist.
std::vector<std::uint64_t> steps_in(const std::filesystem::path& run, const Runtime& runtime,
                                    Steps which = Steps::committed);

/// Removes the shards, among a folder's sorted names, that its manifest does not need.
void sweep_step(const std::filesystem::path& folder, const std::vector<std::string>& names,
                Draft& draft, const Runtime& runtime);

/// Writes a step and commits it, and then drops those that are not kept.
void publish_step(const std::filesystem::path& run, const CheckpointOptions& options,
                  std::uint64_t step, const Metadata& metadata,
                  const std::vector<Outgoing>& tensors, const WriteContext& context);

}  // namespace headrace
