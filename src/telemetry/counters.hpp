#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "buckets.hpp"
#include "clock.hpp"
#include "diagnose.hpp"
#include "direction.hpp"
#include "headrace/stats.hpp"
#include "headrace/tensor.hpp"

namespace headrace {

struct Way {
  DeviceId device;
  std::uint64_t drive = 0;
  Direction direction = Direction::read;
  Route route = Route::cached;

  bool operator==(const Way&) const = default;
};

/// A chunk that has arrived.
struct Passage {
  Way way;
  std::string_view file;
  std::string_view not_direct;  ///< The code of the reason; empty where it was direct.
  std::uint64_t bytes = 0;
  std::uint64_t storage_bytes = 0;
  std::uint64_t operations = 0;
  unsigned depth = 0;
  Span storage;
  Span device;
};

/// What `stats` reports. Thread-safe. Threads count in shards of their own, so that they do not
/// wait for each other.
class Counters {
 public:
  /// This process's. It is never destroyed, and a forked child starts from nothing.
  static Counters& shared();

  void count(const Passage& passage);
  void count_wait(double caller_seconds, double stream_seconds);
  void count_retry(std::string_view cause);
  void count_error(const std::exception_ptr& error);

  /// `measure` is called for each snapshot until `forget_pool`, and must not call this.
  void watch_pool(const void* owner, std::function<PoolUse()> measure);
  void forget_pool(const void* owner);

  Stats snapshot();

 private:
  static constexpr std::size_t most_windows = 60;

  struct Flow {
    Way way;
    std::string file;  // the first, which tells the mount among those of one drive
    std::uint64_t bytes = 0;
    std::uint64_t storage_bytes = 0;
    std::uint64_t operations = 0;
    std::map<std::string, std::uint64_t, std::less<>> not_direct;
    Buckets<25> storage_latency;  // in microseconds
    Buckets<25> device_latency;
    Buckets<11> depth;
    std::array<Window, most_windows> windows;

    void add_to(Traffic& traffic, History& history) const;
  };

  struct alignas(64) Shard {
    std::mutex mutex;
    std::vector<Flow> flows;
    double caller_wait = 0;
    double stream_wait = 0;

    Flow& flow_of(Way way, std::string_view file);
  };

  Shard& own_shard();
  void add_pools(Stats& stats);

  std::array<Shard, 32> shards_;

  std::mutex events_mutex_;  // guards the next two
  std::map<std::string, std::uint64_t> retries_;
  std::map<std::string, std::uint64_t> errors_;

  std::mutex snapshot_mutex_;  // guards the next two
  std::map<const void*, std::function<PoolUse()>> pools_;
  std::map<std::uint64_t, std::string> mounts_;  // by drive; kept, so that a label never changes
};

}  // namespace headrace
