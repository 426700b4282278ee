// Deciding which files of a run's steps are removed. format/names.hpp defines generations.
//
// A generation has an uncommitted marker from before its first shard is written until after its
// commit, and again from before its manifest is removed until its last shard has gone. So shards
// with neither a manifest nor a marker belong to a step that lost its manifest, and are kept.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "checkpoint/commit.hpp"
#include "checkpoint/run_steps.hpp"
#include "headrace/checkpoints.hpp"

namespace headrace::checkpoint {

/// Records why a committed step failed verification, or with null that it passed, so that later
/// saves in any process do not count it towards `keep`. A missing file is not recorded, since its
/// drive may only be unmounted. Does nothing if the run cannot be written to.
void record_damage(const StepFolder& step, const Error* damage, storage::Backend& storage);

/// Removes what failed saves, replaced saves and unfinished removals left in these steps' folders.
void sweep_steps(const std::vector<StepFolder>& steps, Commit& commit);

/// Removes a step's files. Its folder stays if the user keeps a file in it.
void remove_step(const StepFolder& step, Commit& commit);

/// The key of a step's metric in its manifest's metadata.
inline constexpr const char* metric_key = "headrace.metric";
/// The metrics of a run's steps, by their position. It is NaN for a step that has none.
using Metrics = std::map<decltype(StepFolder().position()), double>;

/// If `metadata` has no metric, gives it that of the run's step `number`, which it will replace.
/// A stale step passes on none, since it held other weights. Returns whether `metadata` changed.
bool inherit_metric(Metadata& metadata, const storage::Location& run, std::uint64_t number,
                    storage::Backend& storage);

/// Applies `keep`, `keep_every` and `keep_best` after the commit of step `saved`. `earlier` is the
/// run's listing from before it. `metrics` spares the next call from reading the manifests again.
void drop_old_steps(const std::vector<StepFolder>& earlier, const StepFolder& saved,
                    const CheckpointOptions& options, Metrics& metrics, Commit& commit,
                    Runtime& runtime);

}  // namespace headrace::checkpoint
