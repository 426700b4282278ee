// Reads a dataset's records into its Ring ahead of the consumer.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "dataset/ring.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"

namespace headrace::dataset {

/// Decides how many records to read beyond the next batch (`depth`), and how many in one read. It
/// starts small, so that the first batch comes soon and a slow consumer puts little load on the
/// drive.
class ReadAheadPolicy {
 public:
  /// What happened while one read was in flight.
  struct Observation {
    bool was_early = false;      ///< No batch needed the read when it started.
    bool is_needed = false;      ///< The next batch needs the read, now that it has ended.
    std::uint64_t consumed = 0;  ///< Records that the consumer took meanwhile.
  };

  ReadAheadPolicy(std::uint64_t min_depth, std::uint64_t max_depth, std::uint64_t record_bytes)
      : max_depth_(max_depth),
        max_read_(32 * MiB / record_bytes),
        depth_(std::min(max_depth, std::max(min_depth, reads_in_flight * MiB / record_bytes))) {}

  std::uint64_t depth() const { return depth_; }
  std::uint64_t read() const {
    return std::max<std::uint64_t>(1, std::min(depth_ / reads_in_flight, max_read_));
  }

  /// Doubles the depth until the consumer takes less than half of it during one read.
  void observe(const Observation& observation) {
    if (observation.was_early && (observation.is_needed || 2 * observation.consumed > depth_))
      depth_ = std::min(max_depth_, 2 * depth_);
  }

 private:
  static constexpr std::uint64_t reads_in_flight = 4;

  std::uint64_t max_depth_;
  std::uint64_t max_read_;
  std::uint64_t depth_;
};

/// Keeps a Ring filled ahead of its consumer. One thread starts reads and another completes them,
/// so a stalled consumer holds none of the engine's resources. Thread-safe.
class Prefetcher {
 public:
  /// Everything that a Task refers to must outlive the Prefetcher.
  struct Task {
    const Catalog& catalog;
    const Order& order;
    const Ring& ring;
    engine::Pipeline& pipeline;
    engine::ReportBuilder& report_builder;
    engine::TransferConfig transfer_config;
    std::uint64_t first = 0;  ///< The first position to deliver.
    std::uint64_t end = 0;    ///< One past the last position to deliver.
    std::uint64_t batch = 0;  ///< The most records in one batch.
  };

  struct Progress {
    std::uint64_t position = 0;
    double io_seconds = 0;
    ReadAheadPolicy read_ahead;
  };

  /// Nothing is written to the ring until `start_fence`, which may be null, has passed.
  Prefetcher(const Task& task, std::unique_ptr<device::Fence> start_fence);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() { stop(); }

  /// The position up to which records can be delivered.
  std::uint64_t ready() const;
  /// Waits until `ready()` reaches `position`. Throws if it never will.
  void wait_for(std::uint64_t position);
  /// The last position of each run that holds a record of the batch from the consumer's position up
  /// to `end`. A Gather needs these where records overlap.
  std::vector<std::uint64_t> lasts(std::uint64_t end) const;
  /// Advances the consumer to `position`. The ring slots before it are reused once `fence`, which
  /// may be null, has passed.
  void consumed(std::uint64_t position, std::unique_ptr<device::Fence> fence);
  /// Starts no more reads until `consumed` is called.
  void pause();

  Progress progress() const;
  /// Cancels the reads. Afterwards nothing touches the ring. Only one thread at a time may call it.
  void stop();

 private:
  struct InFlightRead {
    std::shared_ptr<RingRead> read;
    bool was_early = false;
    std::uint64_t consumed_before = 0;
  };
  struct DeliveredBatch {
    std::uint64_t position = 0;
    std::unique_ptr<device::Fence> fence;
  };
  using Lock = std::unique_lock<std::mutex>;

  void issue_all(device::Fence* start_fence);
  void issue(Lock& lock);
  void free_delivered(Lock& lock);
  void complete_all();
  void complete(Lock& lock);
  void fail_from(std::uint64_t position);

  // These three need the lock.
  std::uint64_t needed() const;
  std::uint64_t next_read(std::uint64_t freed) const;
  bool has_work() const;

  const Task task_;
  const std::uint64_t read_end_;
  RingReader reader_;

  mutable std::mutex mutex_;  // guards what follows
  std::condition_variable to_issue_;
  std::condition_variable to_complete_;
  std::condition_variable filled_more_;
  ReadAheadPolicy read_ahead_;
  // Four positions, in ascending order: ring slots reusable, delivered, read, and requested.
  std::uint64_t freed_;
  std::uint64_t consumed_;
  std::uint64_t filled_;
  std::uint64_t issued_;
  std::deque<DeliveredBatch> delivered_;
  std::deque<InFlightRead> in_flight_;
  std::deque<std::uint64_t> lasts_;
  std::size_t files_held_ = 0;
  bool is_paused_ = false;
  std::exception_ptr error_;
  std::uint64_t error_position_ = 0;
  CancelSource stop_;
  unsigned reading_ = 0;
  Clock::time_point reading_since_;
  Clock::duration read_time_{};

  std::thread issuer_;
  std::thread completer_;
};

}  // namespace headrace::dataset
