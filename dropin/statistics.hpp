#pragma once

#include <atomic>
#include <mutex>

#include "abi.hpp"
#include "direction.hpp"
#include "headrace/report.hpp"
#include "headrace/tensor.hpp"

namespace headrace::dropin {

/// cuFile's counters, for what the engine serves. None of that is DMA, so all of it counts as
/// POSIX. Thread-safe.
struct Statistics {
  explicit Statistics(int first_level) : level(first_level), is_on(first_level > 0) {}

  void count(cufile::Outcomes cufile::Level1::* calls);
  void count(Direction direction, DeviceId device, const Report& report);
  /// Throws unless the level is at least that.
  cufile::Level3 read(int least_level);

  std::atomic<int> level;
  std::atomic<bool> is_on;
  std::mutex mutex;
  cufile::Level3 counts{};
};

}  // namespace headrace::dropin
