// Reading the state of a run's steps from the names of their files, on a drive or in a bucket.
// format/names.hpp defines generations, markers and the commit order.
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/runtime.hpp"
#include "format/manifest.hpp"

namespace headrace::checkpoint {

/// The subject of the Commit of every save to a run, so that those saves take turns.
inline constexpr std::string_view run_commit_subject = "steps";

enum class StepState : std::uint8_t {
  committed,      ///< The folder has a manifest.
  lost_manifest,  ///< It has no manifest, but has shards that are not marked as uncommitted.
  uncommitted,    ///< It holds only what a save or a removal leaves while it runs, or if killed.
  no_shards,      ///< It has no manifest and no shards, and no save explains that.
};

/// What a step's folder holds of one save.
struct Generation {
  std::vector<std::string> shards;
  bool has_uncommitted_marker = false;
  bool has_damaged_marker = false;
  /// The manifest names these shards, or it cannot be read and so may name them.
  bool is_live = false;
};

struct StepFolder {
  std::uint64_t number = 0;
  storage::Location folder;
  std::vector<std::string> names;  ///< The sorted names of all files in the folder.
  StepState state = StepState::uncommitted;
  std::map<std::string, Generation> generations;  ///< By name.
  /// Unset if no shard or manifest is left to tell it. 0 in version 1 of the layout.
  std::optional<std::uint64_t> commit_order;
  /// A lower step was committed later, as after a rollback. Only `order_steps` sets this.
  bool is_stale = false;
  /// The folder is a symbolic link, perhaps to another run's step, and must not be written to.
  bool is_link = false;
  /// Why the folder could not be listed, or a manifest that was needed could not be read.
  std::exception_ptr failure;

  /// Sorts steps from the first committed to the last.
  auto position() const { return std::pair(commit_order, number); }
};

/// Every step's folder, in commit order and oldest first. Steps that have no order come first, by
/// number. Empty if the run does not exist.
std::vector<StepFolder> list_steps(const storage::Location& run, storage::Backend& storage);
/// Sorts steps as `list_steps` does, and marks the stale ones. Equal steps keep their order.
void order_steps(std::vector<StepFolder>& steps);
/// Whether another save has committed, replaced or dropped the step since it was listed.
bool has_changed(const StepFolder& listed, storage::Backend& storage);
/// Whether the names of a committed step's files show that it is damaged.
bool is_known_damaged(const StepFolder& step);
/// One step's folder, which need not exist.
StepFolder read_step(const storage::Location& run, std::uint64_t number, storage::Backend& storage);
/// Describes any folder that holds these sorted names as a step.
StepFolder describe_step(const storage::Location& folder, std::vector<std::string> names,
                         storage::Backend& storage);

/// Throws if the run's folder lies on a file system that is not mounted, and so would look empty.
void check_mounted(const storage::Location& run);

/// The manifest in a folder.
format::Manifest read_manifest(const storage::Location& folder, storage::Backend& storage);

/// The numbers of the committed steps, ascending.
std::vector<std::uint64_t> committed_steps(const storage::Location& run, storage::Backend& storage);

/// The manifest's location for each step, sorted, even for a step that has lost that file. `run`
/// may be relative.
std::vector<storage::Location> step_manifests(const storage::Location& run, const Runtime& runtime);

/// Whether a failure to read a step shows that the step is damaged. A newer format version, a
/// failing server, or a lack of memory, descriptors or permission does not.
bool is_damage(const Error& error);

}  // namespace headrace::checkpoint
