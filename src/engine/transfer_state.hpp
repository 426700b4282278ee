#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/plan.hpp"
#include "engine/report_builder.hpp"
#include "storage/store.hpp"
#include "util/cancel.hpp"

namespace headrace::engine {

/// The settings of one transfer.
struct TransferConfig {
  Direction direction = Direction::read;
  std::optional<Route> require;
  /// No byte moves before the work queued on this stream has ended.
  std::optional<void*> stream;
  /// The transfer's latency matters more than its rate. See Pipeline for what that changes.
  bool is_small = false;
  /// The transfer is a small look-up, whose chunks go ahead of other transfers' chunks.
  bool is_urgent = false;
  /// All pieces are checksum-only, and the bytes that they check count as delivered.
  bool only_checks = false;
  /// False for a copy within the process, which the counters leave out.
  bool reaches_storage = true;
  /// The transfer is one of many that write a large file, so even its small ranges bypass the page
  /// cache.
  bool is_bulk_write = false;
  /// Only a background thread waits for the transfer, so the counters leave that wait out.
  bool is_prefetch = false;
  /// The job will read these bytes again, so filling the page cache pays on a drive of any speed.
  bool fills_cache = false;
  /// The rest of the files is welcome in the page cache too, so the kernel may read more than is
  /// needed.
  bool caches_all = false;
  /// Set for a read of a model, which a later process may well repeat. Returns the bytes that the
  /// page cache would have to hold. It is called at most once for each job; see CachePolicy.
  std::function<std::uint64_t()> cache_footprint;
  /// With `cache_footprint`: about how many bytes the transfer will deliver.
  std::uint64_t expected_bytes = 0;
};

/// One transfer's open chunks and its first error, shared with the pipeline's threads. Thread-safe.
/// A chunk is *open* from when it is queued until nothing touches its memory any more. The state
/// may be destroyed as soon as its last chunk is closed.
class TransferState {
 public:
  TransferState(ReportBuilder& report_builder, TransferConfig config)
      : report_builder_(report_builder), config_(std::move(config)) {}
  TransferState(const TransferState&) = delete;
  TransferState& operator=(const TransferState&) = delete;
  // The thread that closed the last chunk may still hold the lock.
  ~TransferState() { const std::lock_guard lock(mutex_); }

  ReportBuilder& report_builder() const { return report_builder_; }
  const TransferConfig& config() const { return config_; }

  void open(const Plan& plan);
  /// Each opened chunk is closed once, and only after `fail` if an error ended it.
  void close(const Chunk& chunk);

  /// Stops the transfer. Only the first error is kept.
  void fail(std::exception_ptr error);
  std::exception_ptr error() const;
  /// Is cancelled once the transfer has failed or been cancelled.
  CancelToken cancel_token() const { return stopped_.token(); }

  /// When the stream had ended the work that came before the transfer; the far future until then.
  Clock::time_point stream_idle_since() const { return stream_idle_since_; }
  void set_stream_idle_since(Clock::time_point time) { stream_idle_since_ = time; }

  /// Whether, within the timeout, the item (or else every item) has moved or the transfer has
  /// failed.
  bool wait_for(std::optional<std::size_t> item, std::chrono::milliseconds timeout);
  bool is_idle() const { return open_chunks_ == 0; }
  /// Sleeps until no chunk is open.
  void drain();

 private:
  ReportBuilder& report_builder_;
  const TransferConfig config_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::size_t> open_chunks_ = 0;  // changes only under the lock
  std::vector<std::uint64_t> open_pieces_;    // by item
  unsigned item_waiters_ = 0;
  std::exception_ptr error_;
  CancelSource stopped_;  // cancelled once there is an error, and read without the lock
  std::atomic<Clock::time_point> stream_idle_since_;
};

}  // namespace headrace::engine
