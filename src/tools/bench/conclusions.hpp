// Pure functions that derive knees, bottlenecks, predictions and tuning from measurements.
#pragma once

#include "tools/bench/bench.hpp"

namespace headrace::tools::bench {

/// The run with the median rate. `runs` must not be empty.
Measurement median_of(std::vector<Measurement> runs);

/// The drive's ceiling: its rate at the default settings, unless `best` is faster by more than
/// noise.
Measurement drive_ceiling(const Measurement& defaults, const Measurement& best);

/// The knee of each series of a hop that has at least three depths.
std::vector<Knee> find_knees(std::span<const Measurement> measurements);

/// Sets the job's `slowest_hop` and `is_hop_bound`.
void find_bottleneck(JobResult& job, const std::map<std::string, Measurement>& ceilings);

/// Timings of the scratch model, from which a prediction is scaled.
struct ScratchTimes {
  std::uint64_t bytes = 0;   ///< Moved by each timed job.
  double warm_seconds = 0;   ///< The time of a warm load that grows with its size.
  double fixed_seconds = 0;  ///< The time that starting an engine adds.
};

/// Predicts the job's time for a model of `bytes`. The fixed time is not scaled.
double predict_seconds(const JobResult& job, const ScratchTimes& times, std::uint64_t bytes);

/// The options that suit this node, derived from the survey's knees and ceilings.
std::map<std::string, std::uint64_t> tuning_for(const Survey& survey, unsigned cores);

/// `job` is a load of plain bytes.
PackedPrediction predict_packed(const JobResult& job, const DecoderTrial& decoder);

}  // namespace headrace::tools::bench
