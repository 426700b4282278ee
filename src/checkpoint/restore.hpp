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

#include "checkpoint/rank_group.hpp"
#include "checkpoint/run.hpp"
#include "model/model_reader.hpp"

namespace headrace::checkpoint {

/// A step whose manifest has been read.
struct OpenStep {
  storage::Location folder;
  std::unique_ptr<const model::ModelReader> reader;
  /// The manifest's. If a group of this size saved the step, this rank's own entries replace those.
  Metadata metadata;
};

/// How a front end supplies the targets of a restore. Either function may throw to end the restore.
struct RestoreTargets {
  /// By the names of stored tensors. An empty list stands for the whole tensor.
  using Slices = std::map<std::string, std::vector<Slice>>;
  struct Plan {
    /// The names of stored tensors, each with a dtype that the tensor will be converted to.
    std::vector<std::pair<std::string, DType>> conversions;
    /// All that will be read, and so must be verified. Unset means the whole step.
    std::optional<Slices> reads;
    DeviceId device;  ///< A GPU that holds some of the targets, or else the host.
  };
  /// Fills targets from the step, and returns the report of that call alone.
  using Fill = std::function<Report(const std::map<std::string, Tensor>& targets, const Slices&)>;

  /// Chooses the targets for a step. It must not change them. If the step then proves damaged, it
  /// is called again for another.
  std::function<Plan(const OpenStep& step)> plan;
  /// Called once every check has passed, with a report whose fallbacks name what was passed over.
  /// It passes the targets to `fill`, in several calls if a stored tensor has several targets.
  std::function<void(const Report& verification, const Fill& fill)> supply;
};

/// Finds the step as Checkpoints::restore describes, verifies it, checks that no conversion
/// overflows, and fills the targets. All the ranks take the same step. Each fill reads `options`
/// anew, so `supply` may change their stream.
std::optional<Restored> restore_step(const Run& run, std::optional<std::uint64_t> number,
                                     const RestoreTargets& targets, const LoadOptions& options,
                                     const RankGroup& ranks = {});

}  // namespace headrace::checkpoint
