// Run: where a run's steps are, and which of them stay. format/names.hpp defines generations.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/commit.hpp"
#include "checkpoint/run_steps.hpp"
#include "headrace/checkpoints.hpp"

namespace headrace::checkpoint {

/// The key of a step's metadata that says how many ranks saved it. Absent if one did.
inline constexpr const char* ranks_key = "headrace.ranks";

/// The checked arguments of a Checkpoints. The locations are absolute.
struct Run {
  explicit Run(const Checkpoints& checkpoints);

  storage::Location folder;
  std::optional<storage::Location> mirror;
  CheckpointOptions options;  ///< `keep` is set if any step is ever dropped.
};

/// A step that is being committed.
struct NewStep {
  storage::Location folder;
  std::string generation;
  Commit& commit;
  bool replaces = false;  ///< The folder has a committed step already.
  /// Set it if another process may still be writing a shard. A later save then does the sweep.
  bool has_running_writers = false;
};

/// Sweeps the run, marks a new generation in the step's folder, and calls `write`, which must add
/// the shards and publish them with the manifest. Then it drops the steps that are not kept. A copy
/// of a step passes the `generation` of the original.
void commit_step(const Run& run, std::uint64_t number, const std::optional<std::string>& generation,
                 const WriteContext& context, const std::function<void(NewStep&)>& write);

/// Gives this process's later saves a higher commit order than a mirror's step has. The step may
/// come from a node whose clock is ahead.
void commit_after(const StepFolder& step);

/// Copies step `saved` to the run's mirror, after any earlier steps that are newer than all of the
/// mirror's. A failure becomes a fallback of the report. It also fails the process at exit, unless
/// a later call for the run succeeds.
void update_mirror(const Run& run, std::uint64_t saved, Runtime& runtime, Report& report);

/// The error of a call that needs all of a run's steps, if `cause` kept it from listing the mirror.
Error unlisted_mirror(const Error& cause);

}  // namespace headrace::checkpoint
