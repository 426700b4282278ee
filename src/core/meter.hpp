#pragma once

#include "counters.hpp"
#include "job.hpp"
#include "settings.hpp"

namespace headrace {

class Trace;

/// Times one pipeline's chunks, for the counters, the trace and NVTX. Any thread may call it for a
/// job that it holds.
class Meter {
 public:
  /// Throws if the trace cannot be written.
  Meter(const Settings& settings, DeviceId device);

  bool traces() const { return trace_ != nullptr; }

  void begin_step(Job& job, Step step) const;
  /// Does nothing unless a step has begun.
  static void end_step(Job& job);
  void record(const Job& job, const Moved& moved) const;

  /// The time from which a caller's wait counts; unset if it does not.
  std::optional<Clock::time_point> begin_wait(const Ledger& ledger) const;
  void end_wait(const Ledger& ledger, Clock::time_point begun) const;

 private:
  DeviceId device_;
  bool counts_;
  Trace* trace_;
};

}  // namespace headrace
