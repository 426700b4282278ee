// Rules that read trouble from the counters. They are pure.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "headrace/stats.hpp"

namespace headrace {

/// Sums over the chunks that left storage in a few seconds.
struct Window {
  static constexpr std::chrono::seconds length{5};

  std::int64_t number = -1;
  std::uint64_t chunks = 0;
  std::uint64_t bytes = 0;
  std::uint64_t depths = 0;
  double seconds = 0;

  void add(const Window& other) {
    chunks += other.chunks;
    bytes += other.bytes;
    depths += other.depths;
    seconds += other.seconds;
  }
};

/// Recent windows, by number.
using History = std::map<std::int64_t, Window>;

/// There is one history for each of the stats' traffic.
std::vector<Reason> diagnose(const Stats& stats, std::span<const History> histories);

}  // namespace headrace
