// Recognising, by their names, checkpoints in a run's folder that are not steps of the run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "runtime.hpp"

namespace headrace {

/// For a run that has no step: throws if its folder is itself a step, or holds anything that looks
/// like a checkpoint, such as another tool's files or another run.
void refuse_foreign_checkpoints(const std::filesystem::path& run, const Runtime& runtime);

/// The entries of the folder that are named like a checkpoint of a step after `step`, such as
/// "checkpoint-900" or "step_900.pt".
std::vector<std::string> later_foreign_checkpoints(const std::filesystem::path& run,
                                                   std::uint64_t step, const Runtime& runtime);

}  // namespace headrace
