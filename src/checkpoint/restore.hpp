// Restoring a step of a run. Checkpoints::restore does this in C++ and in Python alike, and the two
// differ only in how they supply the targets.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/checkpoints.hpp"
#include "model/model_reader.hpp"

namespace headrace::checkpoint {

/// A step that has been verified. Its files stay open, so a save cannot change it any more.
struct OpenStep {
  std::uint64_t number = 0;
  storage::Location folder;
  std::unique_ptr<const model::ModelReader> reader;
  /// The report of the verification. Its fallbacks name what was passed over.
  Report verification;
};

/// How a front end supplies the targets of a restore. Either function may throw to end the restore.
struct RestoreTargets {
  /// The names of stored tensors, each with a dtype that the tensor will be converted to.
  using Conversions = std::vector<std::pair<std::string, DType>>;
  /// Fills targets from the step, and returns the report of that call alone.
  using Fill = std::function<Report(const std::map<std::string, Tensor>& targets)>;

  /// Chooses the targets for the step that was found. It must not change them.
  std::function<Conversions(const OpenStep& step)> plan;
  /// Called once every check has passed. It passes the targets to `fill`, in several calls if a
  /// stored tensor has several targets.
  std::function<void(const Fill& fill)> supply;
};

/// Finds the step as Checkpoints::restore describes, verifies it, checks that no conversion
/// overflows, and fills the targets. `run` must be absolute. Each fill reads `options` anew, so
/// `supply` may change their stream.
std::optional<Restored> restore_step(const storage::Location& run,
                                     std::optional<std::uint64_t> number,
                                     const RestoreTargets& targets, const LoadOptions& options);

}  // namespace headrace::checkpoint
