#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "lookahead.hpp"
#include "ring.hpp"

namespace headrace {

/// Keeps a ring filled ahead of its consumer. One thread starts reads and another ends them, so a
/// consumer that stalls holds nothing of the engine's. Thread-safe.
class Feeder {
 public:
  /// All that it refers to must outlive the feeder.
  struct Task {
    const Catalog& catalog;
    const Order& order;
    const Ring& ring;
    Pipeline& pipeline;
    Tally& tally;
    Terms terms;
    std::uint64_t first = 0;  ///< It delivers the positions from this one
    std::uint64_t end = 0;    ///< to before this,
    std::uint64_t batch = 0;  ///< and at most so many at once.
  };

  struct Progress {
    std::uint64_t position = 0;
    double io_seconds = 0;
    Lookahead lookahead;
  };

  /// The ring is not written before `gate`, which may be null.
  Feeder(const Task& task, std::unique_ptr<Fence> gate);
  Feeder(const Feeder&) = delete;
  Feeder& operator=(const Feeder&) = delete;
  ~Feeder() { stop(); }

  /// The positions before this can be delivered.
  std::uint64_t ready() const;
  /// Until that has reached `position`. Throws if it never will.
  void wait_for(std::uint64_t position, const Poll& poll);
  /// For a Gather of the positions from the consumer's to `end`.
  std::vector<std::uint64_t> lasts(std::uint64_t end) const;
  /// Moves the consumer to `position`. What lies before it is free after the fence, if there is
  /// one.
  void consumed(std::uint64_t position, std::unique_ptr<Fence> fence);

  Progress progress() const;
  /// Afterwards nothing touches the ring. One thread calls it at a time.
  void stop();

 private:
  struct Flying {
    std::shared_ptr<RingRead> read;
    bool was_early = false;
    std::uint64_t consumed_before = 0;
  };
  struct Taken {
    std::uint64_t position = 0;
    std::unique_ptr<Fence> fence;
  };
  using Lock = std::unique_lock<std::mutex>;

  void issue_all(Fence* gate);
  void issue(Lock& lock);
  void free_taken(Lock& lock);
  void land_all();
  void land(Lock& lock);
  void fail_from(std::uint64_t position);

  // These need the lock.
  std::uint64_t needed() const;
  std::uint64_t next_read(std::uint64_t freed) const;
  bool has_work() const;

  const Task task_;
  const std::uint64_t read_end_;
  RingReader reader_;

  mutable std::mutex mutex_;  // guards what follows
  std::condition_variable to_issue_;
  std::condition_variable to_land_;
  std::condition_variable filled_more_;
  Lookahead lookahead_;
  // In the order of their positions:
  std::uint64_t freed_;
  std::uint64_t consumed_;
  std::uint64_t filled_;
  std::uint64_t issued_;
  std::deque<Taken> taken_;
  std::deque<Flying> flying_;
  std::deque<std::uint64_t> lasts_;
  std::size_t files_held_ = 0;
  std::exception_ptr error_;
  std::uint64_t error_position_ = 0;
  bool stopping_ = false;
  unsigned reading_ = 0;
  Clock::time_point reading_since_;
  Clock::duration read_time_{};

  std::thread issuer_;
  std::thread lander_;
};

}  // namespace headrace
