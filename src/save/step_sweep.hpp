// Marking and removing the files of a run's steps.
//
// A generation has an uncommitted marker from before its first shard is written until after its
// commit, and again from before its manifest is removed until its last shard has gone. So shards
// with neither a manifest nor a marker belong to a step that lost its manifest, and are kept.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "draft.hpp"
#include "run_steps.hpp"

namespace headrace {

/// Writes a generation's uncommitted marker, durably.
void mark_uncommitted(const std::filesystem::path& folder, std::string_view generation,
                      Draft& draft, const Runtime& runtime);
/// Records whether a committed step failed verification, so that later saves in any process do not
/// count it towards `keep`. Does nothing where the run cannot be written to.
void record_damage(const StepFolder& step, bool is_damaged, const Runtime& runtime);

/// The name of a step's shard on another drive. It depends on where the run is, so that a copy of
/// the run never removes the original's shards.
std::string name_on_drive(const std::filesystem::path& shard);

/// Removes what failed saves, replaced saves and unfinished removals left in these steps' folders.
void sweep_steps(const std::vector<StepFolder>& steps, Draft& draft, const Runtime& runtime);
/// The same for any one folder that holds these sorted names.
void sweep_step(const std::filesystem::path& folder, const std::vector<std::string>& names,
                Draft& draft, const Runtime& runtime);

/// Applies `keep` after the commit of step `saved`. `earlier` is the run's listing from before it.
void drop_old_steps(const std::vector<StepFolder>& earlier, std::uint64_t saved, std::uint64_t keep,
                    Draft& draft, const Runtime& runtime);

}  // namespace headrace
