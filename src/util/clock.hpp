#pragma once

#include <sys/time.h>

#include <chrono>
#include <ctime>

namespace headrace::inline util {

using Clock = std::chrono::steady_clock;

inline double in_seconds(Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

inline double in_seconds(const timeval& time) {
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
}

inline double process_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) / 1e9;
}

inline Clock::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

/// The time during which some work ran. `name` is null if the work did not run.
struct Span {
  const char* name = nullptr;
  Clock::time_point begin;
  Clock::time_point end;

  double seconds() const { return in_seconds(end - begin); }
};

}  // namespace headrace::inline util
