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

namespace checkpoint {
struct Run;
}  // namespace checkpoint

struct CheckpointOptions {
  /// How many steps stay after a save. Stale steps and steps known to be damaged do not count,
  /// and steps with a higher number than the saved one always stay. Unset means 1 if `keep_every`
  /// or `keep_best` is set, and otherwise all.
  std::optional<std::uint64_t> keep;
  /// Folders to spread each step's tensors over, one on each drive. The step links to them.
  /// A run in S3 has none.
  std::vector<std::filesystem::path> drives;
  /// Steps whose number is a multiple of this stay too.
  std::optional<std::uint64_t> keep_every;
  /// This many steps with the lowest metrics stay too. While no step has a metric, all stay.
  std::optional<std::uint64_t> keep_best;
  /// A second folder, which gets a copy of each committed step and has the same retention. A save's
  /// `result` waits for the copy, and reports its failure as the fallback "mirror_failed". The next
  /// save does not wait for it. If the last copy has failed at exit, an exit status of 0 becomes 1.
  std::optional<std::filesystem::path> mirror;
};

struct Restored {
  std::uint64_t step = 0;
  std::filesystem::path folder;  ///< The step's folder, which `load` can read too.
  Metadata metadata;
  /// The report's `fallbacks` name what was passed over: "damaged_step", "stale_step",
  /// "foreign_checkpoint" and "mirror_failed".
  Report report;
};

/// The numbered steps of a run, in one folder. Any number of threads and processes may use it.
class Checkpoints {
 public:
  /// The folder is made by the first save.
  explicit Checkpoints(const std::filesystem::path& folder, CheckpointOptions options = {});

  /// Saves a step as save_async would, once this run's previous save has ended. It replaces a step
  /// of that number, and removes what crashed saves left. `max_shard_size` does not apply.
  /// `metric` ranks the step for `keep_best`. Without one, the step keeps the metric of the step
  /// that it replaces, unless that is stale.
  Save save(std::uint64_t step, const std::map<std::string, Tensor>& tensors,
            const SaveOptions& options = {}, std::optional<double> metric = std::nullopt) const;

  /// The numbers of the committed steps, in the folder or the mirror, ascending. Throws if the
  /// mirror cannot be listed.
  std::vector<std::uint64_t> steps(const std::optional<Engine>& engine = std::nullopt) const;

  /// Fills the targets from that step, or else from the last committed step that is not damaged.
  /// A step is stale, and is restored only by number, once a lower step was committed after it.
  /// The whole step is verified before any target is written. It may hold more than the targets.
  ///
  /// The result is unset only if no step was named and nothing in the folder looks like a
  /// checkpoint. If no step was named, a mirror that cannot be listed is an error.
  std::optional<Restored> restore(const std::map<std::string, Tensor>& targets,
                                  std::optional<std::uint64_t> step = std::nullopt,
                                  const LoadOptions& options = {}) const;

  /// The folder that a step has, or would have. It is the mirror's if only the mirror has the step.
  std::filesystem::path folder_of(std::uint64_t step,
                                  const std::optional<Engine>& engine = std::nullopt) const;

  /// Removes a step from the folder and the mirror, once this run's saves have ended. Returns
  /// whether either had the step.
  bool remove(std::uint64_t step, const std::optional<Engine>& engine = std::nullopt) const;

 private:
  friend struct checkpoint::Run;

  std::string folder_;  // an absolute path or a URL
  CheckpointOptions options_;
};

}  // namespace headrace
