// Saving and restoring the checkpoints of a training run. A run is a folder, and each numbered
// checkpoint in it is a step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "headrace/save.hpp"

namespace headrace {

struct CheckpointOptions {
  /// How many steps stay after a save. Stale steps and steps known to be damaged do not count,
  /// and steps with a higher number than the saved one always stay. Unset keeps all.
  std::optional<std::uint64_t> keep;
  /// Folders to spread each step's tensors over, one on each drive. The step links to them.
  /// A run in S3 has none.
  std::vector<std::filesystem::path> drives;
};

struct Restored {
  std::uint64_t step = 0;
  std::filesystem::path folder;  ///< The step's folder, which `load` can read too.
  Metadata metadata;
  /// The report's `fallbacks` name what was passed over: "damaged_step", "stale_step" and
  /// "foreign_checkpoint".
  Report report;
};

/// The numbered steps of a run, in one folder. Any number of threads and processes may use it.
class Checkpoints {
 public:
  /// The folder is made by the first save.
  explicit Checkpoints(const std::filesystem::path& folder, CheckpointOptions options = {});

  /// Saves a step as save_async would, once this run's previous save has ended. It replaces a step
  /// of that number, and removes what crashed saves left. `max_shard_size` does not apply.
  Save save(std::uint64_t step, const std::map<std::string, Tensor>& tensors,
            const SaveOptions& options = {}) const;

  /// The numbers of the committed steps, ascending.
  std::vector<std::uint64_t> steps(const std::optional<Engine>& engine = std::nullopt) const;

  /// Fills the targets from that step, or else from the last committed step that is not damaged.
  /// A step is stale, and is restored only by number, once a lower step was committed after it.
  /// The whole step is verified before any target is written. It may hold more than the targets.
  ///
  /// The result is unset only if no step was named and nothing in the folder looks like a
  /// checkpoint.
  std::optional<Restored> restore(const std::map<std::string, Tensor>& targets,
                                  std::optional<std::uint64_t> step = std::nullopt,
                                  const LoadOptions& options = {}) const;

  /// The folder that a step has, or would have.
  std::filesystem::path folder_of(std::uint64_t step) const;

 private:
  std::string folder_;  // an absolute path or a URL
  CheckpointOptions options_;
};

}  // namespace headrace
