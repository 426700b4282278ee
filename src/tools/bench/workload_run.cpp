#include "tools/bench/workload_run.hpp"

#include <bit>
#include <cmath>
#include <numeric>
#include <thread>

namespace headrace::tools::bench {
namespace {

// A permutation of the numbers below `count`, so that a random pass reads no block twice.
std::uint64_t shuffled(std::uint64_t number, std::uint64_t count, std::uint64_t seed) {
  const std::uint64_t mask = std::bit_ceil(count) - 1;
  const auto shift = static_cast<unsigned>(std::popcount(mask) / 2 + 1);
  do {
    for (int round = 0; round < 3; ++round) {
      number = (number * 0x9e3779b97f4a7c15 + seed + 1) & mask;
      number ^= number >> shift;
    }
  } while (number >= count);
  return number;
}

}  // namespace

WorkloadRun::WorkloadRun(const Workload& workload)
    : workload_(workload), workers_(workload.depth), running_(workload.depth) {}

std::optional<Extent> WorkloadRun::choose() {
  const Workload& load = workload_;
  const std::uint64_t number = requests_++;
  std::uint64_t size = load.block;
  if (load.block_step != 0) {
    size += number % ((load.max_block - load.block) / load.block_step + 1) * load.block_step;
  }
  const std::uint64_t before = requested_bytes_.fetch_add(size);
  const bool is_late = load.seconds != 0 && in_seconds(Clock::now() - start_) >= load.seconds;
  const bool is_full = load.max_bytes != 0 && before + size > load.max_bytes;
  if (has_failed_ || (number > 0 && (is_late || is_full))) return std::nullopt;

  if (load.random) {
    const std::uint64_t unit = load.alignment != 0 ? load.alignment : load.block;
    const std::uint64_t places = (load.size - worker_buffer_size(load)) / unit + 1;
    return Extent{load.offset + shuffled(number % places, places, load.seed) * unit, size};
  }
  // Each run starts at a different offset, so that it does not find the previous run's blocks in
  // the drive's cache.
  const std::uint64_t blocks = load.size / load.block;
  const std::uint64_t first = load.seed == 0 ? 0 : shuffled(0, blocks, load.seed) * load.block;
  return Extent{load.offset + std::min((first + before) % (blocks * load.block), load.size - size),
                size};
}

std::optional<Extent> WorkloadRun::next(unsigned worker) {
  const auto extent = choose();
  if (extent) {
    workers_[worker].size = extent->size;
    workers_[worker].start = Clock::now();
  } else {
    const std::lock_guard lock(mutex_);
    if (--running_ == 0) ended_.notify_all();
  }
  return extent;
}

void WorkloadRun::done(unsigned worker, const std::map<Route, std::uint64_t>& routes) {
  Worker& own = workers_[worker];
  const double nanoseconds = std::max(1.0, in_seconds(Clock::now() - own.start) * 1e9);
  const auto bucket = static_cast<std::size_t>(std::log2(nanoseconds) * buckets_per_doubling);
  ++own.latencies.at(std::min(bucket, own.latencies.size() - 1));
  own.bytes += own.size;
  for (const auto& [route, bytes] : routes) own.routes[route] += bytes;
}

void WorkloadRun::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!error_) error_ = std::move(error);
  has_failed_ = true;
}

void WorkloadRun::wait() {
  const auto has_ended = [&] {
    std::unique_lock lock(mutex_);
    return ended_.wait_for(lock, cancel_check_interval, [&] { return running_ == 0; });
  };
  do {
    try {
      check_cancelled();
    } catch (...) {
      fail(std::current_exception());
    }
  } while (!has_ended());
  if (error_) std::rethrow_exception(error_);
}

double WorkloadRun::percentile(double share, std::uint64_t operations) const {
  const double rank = std::ceil(share * static_cast<double>(operations));
  std::size_t bucket = 0;
  for (std::uint64_t seen = 0; static_cast<double>(seen) < rank; ++bucket) {
    for (const Worker& worker : workers_) seen += worker.latencies.at(bucket);
  }
  return std::exp2((static_cast<double>(bucket) - 0.5) / buckets_per_doubling) / 1e9;
}

Measurement WorkloadRun::result() const {
  Measurement result{.workload = workload_,
                     .seconds = in_seconds(Clock::now() - start_),
                     .cpu_seconds = process_cpu_seconds() - cpu_start_};
  for (const Worker& worker : workers_) {
    result.bytes += worker.bytes;
    result.operations += std::reduce(worker.latencies.begin(), worker.latencies.end());
    for (const auto& [route, bytes] : worker.routes) result.routes[route] += bytes;
  }
  result.p50 = percentile(0.5, result.operations);
  result.p95 = percentile(0.95, result.operations);
  result.p99 = percentile(0.99, result.operations);
  return result;
}

Measurement run_on_threads(const Workload& workload, const RequestFunction& request,
                           const std::function<void()>& finish) {
  WorkloadRun run(workload);
  const auto work = [&](unsigned worker) {
    while (const auto extent = run.next(worker)) {
      try {
        run.done(worker, request(worker, *extent));
      } catch (...) {
        run.fail(std::current_exception());
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(workload.depth);
    for (unsigned worker = 0; worker < workload.depth; ++worker) {
      try {
        threads.emplace_back(work, worker);
      } catch (...) {
        run.fail(std::current_exception());
        work(worker);
      }
    }
    run.wait();
  }
  if (finish) finish();
  return run.result();
}

}  // namespace headrace::tools::bench
