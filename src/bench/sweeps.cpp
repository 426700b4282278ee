#include "sweeps.hpp"

#include <algorithm>

namespace headrace::bench {
namespace {

using Blocks = std::initializer_list<std::uint64_t>;
using Depths = std::initializer_list<unsigned>;

const Blocks usual_blocks{4 * KiB, 128 * KiB, large_block};

void add(Sweep& sweep, bool writes, bool random, Blocks blocks, Depths depths,
         std::uint64_t most_in_flight = UINT64_MAX) {
  for (const std::uint64_t block : blocks) {
    for (const unsigned depth : depths) {
      if (depth == 1 || depth * block <= most_in_flight)
        sweep.push_back({writes, random, block, depth});
    }
  }
}

}  // namespace

Sweep disk_sweep(bool writes, std::uint64_t most_in_flight) {
  Sweep sweep;
  const Depths few{1, 4, 16};
  if (writes) {
    add(sweep, true, false, usual_blocks, few, most_in_flight);
    add(sweep, true, true, usual_blocks, few, most_in_flight);
  } else {
    const Depths many{1, 2, 4, 8, 16, 32, greatest_depth};
    add(sweep, false, false, {128 * KiB, MiB, large_block, 16 * MiB}, many, most_in_flight);
    add(sweep, false, true, usual_blocks, {1, 4, 16, greatest_depth}, most_in_flight);
  }
  return sweep;
}

Sweep route_sweep(bool writes, std::uint64_t most_in_flight) {
  Sweep sweep;
  for (const bool random : {false, true})
    add(sweep, writes, random, usual_blocks, {1, 16}, most_in_flight);
  return sweep;
}

detail::Workload usual_workload(bool writes, std::uint64_t most_in_flight) {
  const std::uint64_t depth =
      std::clamp<std::uint64_t>(most_in_flight / large_block, 1, usual_depth);
  return {writes, false, large_block, static_cast<unsigned>(depth)};
}

Sweep page_cache_sweep(unsigned cores) {
  Sweep sweep;
  cores = std::min(cores, greatest_depth);
  for (unsigned threads = 1; threads < cores;
       threads += std::min(threads, threads < 16 ? 4U : 8U)) {
    sweep.push_back({false, false, large_block, threads});
  }
  sweep.push_back({false, false, large_block, cores});
  return sweep;
}

Sweep link_sweep(bool writes) {
  Sweep sweep;
  add(sweep, writes, false, {256 * KiB, large_block, 64 * MiB}, {8});
  return sweep;
}

}  // namespace headrace::bench
