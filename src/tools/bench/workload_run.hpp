// Generates the requests of a Workload, and collects their timings into a Measurement.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "device/piece.hpp"
#include "tools/bench/bench.hpp"
#include "util/cancel.hpp"
#include "util/clock.hpp"

namespace headrace::tools::bench {

/// One run of a workload. The clock starts at construction. Only one thread at a time may use each
/// worker.
class WorkloadRun {
 public:
  explicit WorkloadRun(const Workload& workload);

  /// Starts the worker's next request. Returns nothing, and ends the worker, when the run is over.
  std::optional<Extent> next(unsigned worker);
  void done(unsigned worker, const std::map<Route, std::uint64_t>& routes = {});
  /// Ends the run with an error. Each worker must still call `next` to end.
  void fail(std::exception_ptr error);

  /// Waits for every worker to end, and throws the first error.
  void wait();
  /// The measurement up to now, which includes a sync made after the last request.
  Measurement result() const;

 private:
  static constexpr int buckets_per_doubling = 32;

  struct alignas(64) Worker {
    Clock::time_point start;
    std::uint64_t size = 0;
    std::uint64_t bytes = 0;
    std::map<Route, std::uint64_t> routes;
    std::array<std::uint64_t, std::size_t{40} * buckets_per_doubling>
        latencies{};  // log scale from 1 ns
  };

  std::optional<Extent> choose();
  double percentile(double share, std::uint64_t operations) const;

  const Workload workload_;
  std::vector<Worker> workers_;
  const double cpu_start_ = process_cpu_seconds();
  const Clock::time_point start_ = Clock::now();
  std::atomic<std::uint64_t> requests_ = 0;
  std::atomic<std::uint64_t> requested_bytes_ = 0;
  std::atomic<bool> has_failed_ = false;

  std::mutex mutex_;  // guards what follows
  std::condition_variable ended_;
  unsigned running_;
  std::exception_ptr error_;
};

/// Makes one request, and returns its bytes by route.
using RequestFunction =
    std::function<std::map<Route, std::uint64_t>(unsigned worker, Extent extent)>;

/// Runs each worker on its own thread. The time of `finish` is included in the measurement.
Measurement run_on_threads(const Workload& workload, const RequestFunction& request,
                           const std::function<void()>& finish = nullptr);

/// The bytes of memory that each worker needs.
inline std::uint64_t worker_buffer_size(const Workload& workload) {
  return std::max(workload.block, workload.max_block);
}

}  // namespace headrace::tools::bench
