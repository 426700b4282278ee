// The drop-in's two sets of counters: cuFile's statistics, and the record for `headrace run`.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>

#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "storage/cufile/abi.hpp"
#include "tools/run_record.hpp"
#include "util/extent.hpp"
#include "util/handles.hpp"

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

/// Adds transfers and reasons to the RunRecord of `headrace run`. Does nothing outside that
/// command. Thread-safe.
class Recorder {
 public:
  Recorder();

  void add(Direction direction, DeviceId device, const Report& report);
  void not_direct(const Reason& reason) { note("not_direct", reason); }

 private:
  void note(const char* list, const Reason& reason);

  std::string path_;
  Mapping record_;
  std::mutex mutex_;
  std::set<std::string> noted_;
};

}  // namespace headrace::dropin
