// Which workloads a survey runs. Those of one series are next to each other, in order of depth.
#pragma once

#include <vector>

#include "arithmetic.hpp"
#include "headrace/detail/bench.hpp"

namespace headrace::bench {

using Sweep = std::vector<detail::Workload>;

inline constexpr unsigned usual_depth = 16;
inline constexpr unsigned greatest_depth = 64;
inline constexpr std::uint64_t large_block = 4 * MiB;

/// None has more than `most_in_flight` bytes in its lanes, unless it has only one.
Sweep disk_sweep(bool writes, std::uint64_t most_in_flight);
Sweep route_sweep(bool writes, std::uint64_t most_in_flight);
/// As the engine uses a drive by default.
detail::Workload usual_workload(bool writes, std::uint64_t most_in_flight);
Sweep page_cache_sweep(unsigned cores);
Sweep link_sweep(bool writes);

}  // namespace headrace::bench
