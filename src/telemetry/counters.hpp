// The process-wide counters behind `stats`. A *flow* is the traffic between one drive or server and
// one device, in one direction, by one route.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/stats.hpp"
#include "headrace/tensor.hpp"
#include "telemetry/diagnose.hpp"
#include "util/clock.hpp"
#include "util/extent.hpp"

namespace headrace::telemetry {

/// A histogram of whole numbers, with `Bounds` upper bounds: 1, 2, 4 and so on.
template <std::size_t Bounds>
class Buckets {
 public:
  void add(std::uint64_t value, double exactly) {
    const std::size_t bucket = std::bit_width(std::max<std::uint64_t>(value, 1) - 1);
    ++counts_.at(std::min(bucket, Bounds));
    sum_ += exactly;
  }

  /// Adds the counts to `histogram`, in whose unit the whole number `per_unit` is 1.
  void add_to(Histogram& histogram, double per_unit) const {
    histogram.bounds.resize(Bounds);
    histogram.counts.resize(Bounds + 1);
    for (std::size_t i = 0; i <= Bounds; ++i) {
      if (i < Bounds) histogram.bounds[i] = static_cast<double>(std::uint64_t{1} << i) / per_unit;
      histogram.counts[i] += counts_.at(i);
    }
    histogram.sum += sum_;
  }

 private:
  std::array<std::uint64_t, Bounds + 1> counts_{};
  double sum_ = 0;
};

struct FlowKey {
  DeviceId device;
  std::uint64_t drive = 0;
  Direction direction = Direction::read;
  Route route = Route::cached;

  bool operator==(const FlowKey&) const = default;
};

/// The drive number of a store that is host memory.
inline constexpr std::uint64_t memory_drive = UINT64_MAX - 1;

/// The measurements of one finished chunk.
struct ChunkRecord {
  FlowKey key;
  std::string_view file;
  std::string_view origin;      ///< The server of a remote file, such as "s3://bucket".
  std::string_view not_direct;  ///< A reason's code; empty if the route was direct.
  std::uint64_t bytes = 0;
  std::uint64_t storage_bytes = 0;
  std::uint64_t operations = 0;
  unsigned depth = 0;
  Span storage;
  Span device;
};

/// Thread-safe. Each thread counts in its own shard, so that threads do not wait for each other.
class Counters {
 public:
  /// This process's counters. They are never destroyed, and a forked child starts from zero.
  static Counters& shared();

  void count(const ChunkRecord& chunk);
  void count_wait(double caller_seconds, double stream_seconds);
  void count_retry(std::string_view cause);
  void count_error(const std::exception_ptr& error);
  /// hooks.hpp has the names, and the functions to call.
  void count_served(std::string_view hook, std::uint64_t bytes);
  void count_unserved(std::string_view reason, std::uint64_t bytes);

  /// Every `collect` calls `measure`, until `forget_pool`. `measure` must not call the counters.
  void watch_pool(const void* owner, std::function<PoolUse()> measure);
  void forget_pool(const void* owner);

  Stats collect();

 private:
  static constexpr std::size_t max_windows = 60;

  struct Flow {
    FlowKey key;
    // Names the mount: the first file, since a drive can have several mounts, or a server's origin.
    std::string place;
    std::uint64_t bytes = 0;
    std::uint64_t storage_bytes = 0;
    std::uint64_t operations = 0;
    std::map<std::string, std::uint64_t, std::less<>> not_direct;
    Buckets<25> storage_latency;  // in microseconds
    Buckets<25> device_latency;
    Buckets<11> depth;
    std::array<Window, max_windows> windows;

    void add_to(Traffic& traffic, History& history) const;
  };

  struct alignas(64) Shard {
    std::mutex mutex;
    std::vector<Flow> flows;
    double caller_wait = 0;
    double stream_wait = 0;

    Flow& flow_of(FlowKey key, std::string_view place);
  };

  Shard& own_shard();
  void add_pools(Stats& stats);

  std::array<Shard, 32> shards_;

  std::mutex events_mutex_;
  Stats events_;  // only the retries, the errors and the hooks' counts

  std::mutex collect_mutex_;  // guards the next two
  std::map<const void*, std::function<PoolUse()>> pools_;
  std::map<std::uint64_t, std::string> mounts_;  // by drive; kept, so that a label never changes
};

}  // namespace headrace::telemetry
