#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "clock.hpp"
#include "headrace/detail/bench.hpp"
#include "piece.hpp"
#include "poll.hpp"

namespace headrace::bench {

using detail::Measurement;
using detail::Workload;

/// One workload, from when this is made: its requests, and what they took. A lane is used by one
/// thread at a time.
class Run {
 public:
  explicit Run(const Workload& workload);

  /// Starts the lane's next request. Unset when the run is over; the lane has then ended.
  std::optional<Extent> next(unsigned lane);
  void done(unsigned lane, const std::map<Route, std::uint64_t>& routes = {});
  /// Ends the run. The lane still ends only by `next`.
  void fail(std::exception_ptr error);

  /// Waits for every lane, and throws the first error, or what `poll` has thrown.
  void wait(const Poll& poll);
  /// Up to now, so that it includes a sync after the last request.
  Measurement result() const;

 private:
  static constexpr int buckets_per_doubling = 32;

  struct alignas(64) Lane {
    Clock::time_point begun;
    std::uint64_t size = 0;
    std::uint64_t bytes = 0;
    std::map<Route, std::uint64_t> routes;
    std::array<std::uint64_t, std::size_t{40} * buckets_per_doubling> latencies{};  // from 1 ns
  };

  std::optional<Extent> choose();
  double percentile(double share, std::uint64_t operations) const;

  const Workload workload_;
  std::vector<Lane> lanes_;
  const double cpu_start_ = process_cpu_seconds();
  const Clock::time_point start_ = Clock::now();
  std::atomic<std::uint64_t> requests_ = 0;
  std::atomic<std::uint64_t> asked_bytes_ = 0;
  std::atomic<bool> has_failed_ = false;

  std::mutex mutex_;  // guards what follows
  std::condition_variable ended_;
  unsigned running_;
  std::exception_ptr error_;
};

/// Makes one request, and gives the routes that it took.
using Request = std::function<std::map<Route, std::uint64_t>(unsigned lane, Extent extent)>;

/// Runs each lane on a thread of its own. `finish` counts towards the time.
Measurement run_on_threads(const Workload& workload, const Request& request, const Poll& poll,
                           const std::function<void()>& finish = nullptr);

/// The memory that each lane needs.
inline std::uint64_t lane_size(const Workload& workload) {
  return std::max(workload.block, workload.largest_block);
}

}  // namespace headrace::bench
