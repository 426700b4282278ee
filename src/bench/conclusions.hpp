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

/// From the knees and the ceilings.
std::map<std::string, std::uint64_t> tuning_for(const detail::Survey& survey, unsigned cores);

}  // namespace headrace::bench
