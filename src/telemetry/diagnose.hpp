// Rules that detect performance problems in the counters. They are pure functions.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "headrace/stats.hpp"

namespace headrace::telemetry {

/// Sums over the chunks whose storage step ended within one period of five seconds.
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

/// `histories` has one entry for each entry of `stats.traffic`.
std::vector<Reason> diagnose(const Stats& stats, std::span<const History> histories);

}  // namespace headrace::telemetry
