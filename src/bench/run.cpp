#include "run.hpp"

#include <bit>
#include <cmath>
#include <numeric>
#include <thread>

namespace headrace::bench {
namespace {

// Maps the numbers below `count` onto themselves, so that a random pass reads no block twice.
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

Run::Run(const Workload& workload)
    : workload_(workload), lanes_(workload.depth), running_(workload.depth) {}

std::optional<Extent> Run::choose() {
  const Workload& load = workload_;
  const std::uint64_t number = requests_++;
  std::uint64_t size = load.block;
  if (load.block_step != 0) {
    size += number % ((load.largest_block - load.block) / load.block_step + 1) * load.block_step;
  }
  const std::uint64_t before = asked_bytes_.fetch_add(size);
  const bool is_late = load.seconds != 0 && in_seconds(Clock::now() - start_) >= load.seconds;
  const bool is_full = load.most_bytes != 0 && before + size > load.most_bytes;
  if (has_failed_ || (number > 0 && (is_late || is_full))) return std::nullopt;

  if (load.random) {
    const std::uint64_t unit = load.alignment != 0 ? load.alignment : load.block;
    const std::uint64_t places = (load.size - lane_size(load)) / unit + 1;
    return Extent{load.offset + shuffled(number % places, places, load.seed) * unit, size};
  }
  // Runs start in different places, so that none finds the last one's blocks in a drive's cache.
  const std::uint64_t blocks = load.size / load.block;
  const std::uint64_t first = load.seed == 0 ? 0 : shuffled(0, blocks, load.seed) * load.block;
  return Extent{load.offset + std::min((first + before) % (blocks * load.block), load.size - size),
                size};
}

std::optional<Extent> Run::next(unsigned lane) {
  const auto extent = choose();
  if (extent) {
    lanes_[lane].size = extent->size;
    lanes_[lane].begun = Clock::now();
  } else {
    const std::lock_guard lock(mutex_);
    if (--running_ == 0) ended_.notify_all();
  }
  return extent;
}

void Run::done(unsigned lane, const std::map<Route, std::uint64_t>& routes) {
  Lane& own = lanes_[lane];
  const double nanoseconds = std::max(1.0, in_seconds(Clock::now() - own.begun) * 1e9);
  const auto bucket = static_cast<std::size_t>(std::log2(nanoseconds) * buckets_per_doubling);
  ++own.latencies.at(std::min(bucket, own.latencies.size() - 1));
  own.bytes += own.size;
  for (const auto& [route, bytes] : routes) own.routes[route] += bytes;
}

void Run::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!error_) error_ = std::move(error);
  has_failed_ = true;
}

void Run::wait(const Poll& poll) {
  const auto has_ended = [&] {
    std::unique_lock lock(mutex_);
    return ended_.wait_for(lock, poll_interval, [&] { return running_ == 0; });
  };
  do {
    try {
      if (poll) poll();
    } catch (...) {
      fail(std::current_exception());
    }
  } while (!has_ended());
  if (error_) std::rethrow_exception(error_);
}

double Run::percentile(double share, std::uint64_t operations) const {
  const double rank = std::ceil(share * static_cast<double>(operations));
  std::size_t bucket = 0;
  for (std::uint64_t seen = 0; static_cast<double>(seen) < rank; ++bucket) {
    for (const Lane& lane : lanes_) seen += lane.latencies.at(bucket);
  }
  return std::exp2((static_cast<double>(bucket) - 0.5) / buckets_per_doubling) / 1e9;
}

Measurement Run::result() const {
  Measurement result{.workload = workload_,
                     .seconds = in_seconds(Clock::now() - start_),
                     .cpu_seconds = process_cpu_seconds() - cpu_start_};
  for (const Lane& lane : lanes_) {
    result.bytes += lane.bytes;
    result.operations += std::reduce(lane.latencies.begin(), lane.latencies.end());
    for (const auto& [route, bytes] : lane.routes) result.routes[route] += bytes;
  }
  result.p50 = percentile(0.5, result.operations);
  result.p95 = percentile(0.95, result.operations);
  result.p99 = percentile(0.99, result.operations);
  return result;
}

Measurement run_on_threads(const Workload& workload, const Request& request, const Poll& poll,
                           const std::function<void()>& finish) {
  Run run(workload);
  const auto work = [&](unsigned lane) {
    while (const auto extent = run.next(lane)) {
      try {
        run.done(lane, request(lane, *extent));
      } catch (...) {
        run.fail(std::current_exception());
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(workload.depth);
    for (unsigned lane = 0; lane < workload.depth; ++lane) {
      try {
        threads.emplace_back(work, lane);
      } catch (...) {
        run.fail(std::current_exception());
        work(lane);
      }
    }
    run.wait(poll);
  }
  if (finish) finish();
  return run.result();
}

}  // namespace headrace::bench
