// Recognising, by their names, checkpoints in a run's folder that are not steps of the run.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "storage/backend.hpp"

namespace headrace::checkpoint {

/// For a run that has no step: throws if its folder is itself a step, or holds anything that looks
/// like a checkpoint, such as another tool's files or another run.
void refuse_foreign_checkpoints(const storage::Location& run, storage::Backend& storage);

/// The entries of the folder that are named like a checkpoint of a step after `step`, such as
/// "checkpoint-900" or "step_900.pt".
std::vector<std::string> later_foreign_checkpoints(const storage::Location& run, std::uint64_t step,
                                                   storage::Backend& storage);

}  // namespace headrace::checkpoint
