#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "arena.hpp"
#include "plan.hpp"
#include "tally.hpp"

namespace headrace {

/// What holds for every chunk of a transfer.
struct Terms {
  Direction direction = Direction::read;
  std::optional<Route> require;
  /// No byte moves before the work queued on it has ended.
  std::optional<void*> stream;
  /// So few bytes that its latency matters more than its rate.
  bool is_brief = false;
  /// It has only fillers, and the bytes that they check count as delivered.
  bool only_checks = false;
  /// False for a hop within the process, which the counters leave out.
  bool reaches_storage = true;
  /// The thread that waits for it holds up no caller.
  bool is_prefetch = false;
  /// What it reads is to stay in the page cache.
  bool fills_cache = false;
  /// So is the rest of its files, so that a read through the cache may bring in more than it needs.
  bool caches_all = false;
};

/// One transfer's open chunks and its first error, shared with the pipeline's threads.
/// It may be destroyed as soon as its last chunk is closed.
class Ledger {
 public:
  Ledger(Tally& tally, const Terms& terms) : tally_(tally), terms_(terms) {}
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  // Whoever closed the last chunk may still have the lock.
  ~Ledger() { const std::lock_guard lock(mutex_); }

  Tally& tally() const { return tally_; }
  const Terms& terms() const { return terms_; }

  void open(const Plan& plan);
  /// Each opened chunk is closed once, and only after `fail` if an error ended it.
  void close(const Chunk& chunk);

  /// Stops the transfer. Only the first error is kept.
  void fail(std::exception_ptr error);
  std::exception_ptr error() const;

  /// When the stream had ended the work that came before the transfer; the far future until then.
  Clock::time_point stream_idle_since() const { return stream_idle_since_; }
  void set_stream_idle_since(Clock::time_point time) { stream_idle_since_ = time; }

  /// Whether the item, or else every item, is filled or the transfer has failed.
  bool wait_for(std::optional<std::size_t> item, std::chrono::milliseconds timeout);
  bool is_idle() const { return open_chunks_ == 0; }
  /// Sleeps until no chunk is open.
  void drain();

 private:
  Tally& tally_;
  const Terms terms_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<std::size_t> open_chunks_ = 0;  // changes only under the lock
  Arena<8> arena_;
  std::pmr::vector<std::uint64_t> open_pieces_{arena_.get()};  // by item
  unsigned item_waiters_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> has_error_ = false;  // spares the lock
  std::atomic<Clock::time_point> stream_idle_since_;
};

}  // namespace headrace
