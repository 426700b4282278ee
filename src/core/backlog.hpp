// Which chunk runs next, and the slots and windows that it may have.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "headrace/stats.hpp"
#include "job.hpp"
#include "sizing.hpp"

namespace headrace {

using Jobs = std::vector<std::unique_ptr<Job>>;

/// A queue for each route that reads the page cache, one for each file that is written through it,
/// and one for each drive and server, so that all run at once. Not thread-safe.
///
/// Pinning a window holds up every other call to the device. So where windows are preferred, one
/// worker pins at a time. The others meanwhile read further windows into slots, and leave those for
/// it to deliver. The two routes thus share the bytes by their speed on this file and node.
class Backlog {
 public:
  Backlog(const Sizing& sizing, const std::optional<NumaNode>& numa);

  /// Queues a new job, or one that has taken a step.
  void push(std::unique_ptr<Job> job);
  /// Keeps new jobs back until `admit` gets the number that this gives.
  std::uint64_t hold(Jobs jobs);
  void admit(std::uint64_t hold);

  bool has_runnable() { return next_queue() != nullptr; }
  /// The next job that can have all that it needs, with that leased to it; or null.
  std::unique_ptr<Job> pop();
  /// The same among one transfer's new jobs, if one is near the front. Of a transfer that is not
  /// brief, only cached reads count.
  std::unique_ptr<Job> pop_for(const Ledger& ledger);

  bool is_pinning() const { return pinning_ != nullptr; }
  /// Says that the job has no more calls to make to the device.
  void delivered(const Job& job);
  /// Takes back what `pop` leased.
  void release(const Job& job);
  /// Removes a transfer's jobs that have not started.
  Jobs withdraw(const Ledger& ledger);

  PoolUse pool_use(DeviceId device) const;

 private:
  struct Queue {
    std::deque<std::unique_ptr<Job>> waiting;
    unsigned running = 0;
  };

  Queue& queue_of(const Job& job);
  SlotPool& pool_of(const Job& job);
  Queue* next_server();
  Queue* next_queue();
  bool fits_part(const Job& job) const;
  bool has_slot_for(const Job& job);
  bool can_start(const Queue& queue);
  std::unique_ptr<Job> start(Queue& queue, std::ptrdiff_t position);
  void forget_idle_files();

  const Sizing& sizing_;
  SlotPool host_slots_;
  SlotPool spare_slots_;
  SlotPool device_slots_;
  const Job* pinning_ = nullptr;
  Queue begun_;
  Queue cached_;
  Queue mapped_;
  std::map<const Store*, Queue> cached_writes_;
  // Reads do not queue behind a checkpoint's writes, nor those behind a dataset's reads.
  std::map<std::pair<std::uint64_t, Direction>, Queue> drives_;
  std::map<std::uint64_t, Queue> servers_;
  std::map<std::uint64_t, Jobs> held_;
  std::uint64_t holds_ = 0;
};

}  // namespace headrace
