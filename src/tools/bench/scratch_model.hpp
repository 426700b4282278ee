#pragma once

#include <filesystem>
#include <optional>

#include "tools/bench/conclusions.hpp"

namespace headrace::tools::bench {

/// The survey's scratch file: a model whose tensors have the average size of those in the model to
/// predict. Real saves and loads of it are timed, each on a new engine as in a new process, and
/// then scaled to that model.
class ScratchModel {
 public:
  /// The tensors are views of `random_bytes`, sized so that several fit in `space`. Each job is
  /// repeated for about `seconds`, and at least once.
  ScratchModel(const SurveyOptions& options, Region random_bytes, std::uint64_t space,
               double seconds);

  const std::filesystem::path& path() const { return path_; }

  /// Writes the file, of about `bytes`, and times the save. Call it before the loads.
  JobResult save(std::uint64_t bytes);
  JobResult load_cold() const;
  JobResult load_warm();
  /// The predicted seconds of `job` for the model, if one was given. Call it after `load_warm`.
  std::optional<double> predict(const JobResult& job) const;
  /// The rate of one small save, from which the survey chooses the file's size.
  double pilot_rate(std::uint64_t bytes) const;

 private:
  std::uint64_t tensors_in(std::uint64_t bytes) const;
  Report save_tensors(std::uint64_t count) const;
  Report load_tensors(std::uint64_t count, const Engine& engine) const;

  const std::filesystem::path path_;
  const Region random_bytes_;
  const std::optional<ModelSize> model_;
  const std::uint64_t tensor_size_;
  const double seconds_;
  std::uint64_t timed_tensors_ = 0;  // at most as many as the model has
  ScratchTimes times_;               // set by `load_warm`
};

}  // namespace headrace::tools::bench
