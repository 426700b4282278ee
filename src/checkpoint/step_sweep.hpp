// Deciding which files of a run's steps are removed. format/names.hpp defines generations.
//
// A generation has an uncommitted marker from before its first shard is written until after its
// commit, and again from before its manifest is removed until its last shard has gone. So shards
// with neither a manifest nor a marker belong to a step that lost its manifest, and are kept.
#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/commit.hpp"
#include "checkpoint/run_steps.hpp"

namespace headrace::checkpoint {

/// Records whether a committed step failed verification, so that later saves in any process do not
/// count it towards `keep`. Does nothing if the run cannot be written to.
void record_damage(const StepFolder& step, bool is_damaged, storage::Backend& storage);

/// Removes what failed saves, replaced saves and unfinished removals left in these steps' folders.
void sweep_steps(const std::vector<StepFolder>& steps, Commit& commit);

/// Applies `keep` after the commit of step `saved`. `earlier` is the run's listing from before it.
void drop_old_steps(const std::vector<StepFolder>& earlier, std::uint64_t saved, std::uint64_t keep,
                    Commit& commit, Runtime& runtime);

}  // namespace headrace::checkpoint
