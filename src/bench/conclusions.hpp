// What follows from measurements. These functions are pure.
#pragma once

#include "headrace/detail/bench.hpp"

namespace headrace::bench {

/// By rate. There must be one.
detail::Measurement median_of(std::vector<detail::Measurement> runs);

/// The drive at the usual settings, unless the best of the sweep is faster by more than drift.
detail::Measurement drive_ceiling(const detail::Measurement& usual,
                                  const detail::Measurement& best);

/// One for each series of a hop that has three depths or more.
std::vector<detail::Knee> find_knees(std::span<const detail::Measurement> measurements);

void find_bottleneck(detail::Forecast& forecast,
                     const std::map<std::string, detail::Measurement>& ceilings);

/// What loads and saves of the scratch model took, apart from their rates.
struct ScratchTimes {
  std::uint64_t bytes = 0;   ///< That each timed job moved.
  double warm_seconds = 0;   ///< The part of a warm load that grows with its size.
  double fixed_seconds = 0;  ///< What starting an engine adds.
};

/// The job's time for a model of `bytes`. The fixed part is not scaled.
double predict_seconds(const detail::Forecast& job, const ScratchTimes& times, std::uint64_t bytes);

/// From the knees and the ceilings.
std::map<std::string, std::uint64_t> tuning_for(const detail::Survey& survey, unsigned cores);

}  // namespace headrace::bench
