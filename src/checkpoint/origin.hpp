// A mirror that is not mounted looks empty, so a restart on a new node begins afresh. Once the
// mirror is back, that looks like a rollback, after which retention would drop the mirror's steps.
// So a mirrored run that begins afresh gets a random *origin*, which all its steps record.
#pragma once

#include <span>
#include <string>

#include "checkpoint/run.hpp"
#include "checkpoint/run_steps.hpp"

namespace headrace::checkpoint {

inline constexpr const char* origin_key = "headrace.origin";

/// The origin that this process's saves to the run record. A restore sets it. It may be empty.
std::string origin_of(const Run& run);
void set_origin(const Run& run, std::string origin);

/// Throws if a step of the run's folder would replace or roll back a mirrored one of another
/// origin.
void check_same_origin(const StepFolder& step, std::span<const StepFolder> mirrored,
                       storage::Backend& storage);

}  // namespace headrace::checkpoint
