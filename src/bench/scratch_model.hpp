#pragma once

#include <filesystem>
#include <optional>

#include "headrace/detail/bench.hpp"
#include "poll.hpp"

namespace headrace::bench {

/// The scratch file, which is a model with tensors of the size of the one to predict. Its real
/// saves and loads, each on a new engine as in a new process, are scaled to that model.
class ScratchModel {
 public:
  /// The tensors are views of `random_bytes`, and several fit in `room`. Each forecast takes about
  /// `seconds`, or one run.
  ScratchModel(const detail::SurveyOptions& options, Region random_bytes, std::uint64_t room,
               double seconds, Poll poll);

  const std::filesystem::path& path() const { return path_; }

  /// Makes the file, of at least this size. It comes before the loads.
  detail::Forecast save(std::uint64_t bytes);
  detail::Forecast load_cold() const;
  detail::Forecast load_warm();
  /// After those: the seconds of that job for the model, if there is one.
  std::optional<double> predict(const detail::Forecast& job) const;
  /// Of one small save.
  double pilot_rate(std::uint64_t bytes) const;

 private:
  std::uint64_t tensors_in(std::uint64_t bytes) const;
  Report save_tensors(std::uint64_t count) const;
  Report load_tensors(std::uint64_t count, const Engine& engine) const;

  const std::filesystem::path path_;
  const Region random_bytes_;
  const std::optional<detail::ModelSize> model_;
  const std::uint64_t tensor_size_;
  const double seconds_;
  const Poll poll_;
  std::uint64_t timed_tensors_ = 0;  // no more than the model has
  double fixed_seconds_ = 0;         // of a new engine's warm load of those
  double warm_seconds_ = 0;          // and the rest of it
};

}  // namespace headrace::bench
