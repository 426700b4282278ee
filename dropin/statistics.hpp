// cuFile's statistics, as the drop-in keeps them.
#pragma once

#include <atomic>
#include <mutex>

#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "storage/cufile/abi.hpp"
#include "util/extent.hpp"

namespace headrace::dropin {

/// cuFile's statistics, for the calls that the engine serves. None of those use DMA, so all count
/// as POSIX. Thread-safe.
struct Statistics {
  explicit Statistics(int first_level) : level(first_level), is_on(first_level > 0) {}

  void count(Outcomes Level1::* calls);
  void count(Direction direction, DeviceId device, const Report& report);
  /// A copy of the counters. Throws a Failure if the statistics level is below `min_level`.
  Level3 read(int min_level);

  std::atomic<int> level;
  std::atomic<bool> is_on;
  std::mutex mutex;
  Level3 counts{};
};

}  // namespace headrace::dropin
