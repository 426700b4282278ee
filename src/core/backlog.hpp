// Which chunk runs next, and the slots and windows that it may have.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "device.hpp"
#include "ledger.hpp"
#include "plan.hpp"
#include "sizing.hpp"
#include "slot_pool.hpp"
#include "store.hpp"

namespace headrace {

/// A chunk on its way. Its transfer keeps the ledger and the store alive until it is closed.
struct Job {
  Chunk chunk;
  Ledger* ledger = nullptr;
  Store* store = nullptr;

  Slot* slot = nullptr;
  Mapping window;
  std::unique_ptr<Pin> window_pin;
  bool gives_way = false;  ///< A window that is to be copied through slots instead.
  bool landed = false;     ///< Its read has ended, with `read_error`.
  std::exception_ptr read_error;
  std::unique_ptr<Fence> fence;
};

/// A queue for each route, and for staged reads one for each drive, so that all run at once.
/// Not thread-safe.
///
/// Pinning a window holds up every other call to the device. So where windows are preferred, one
/// worker pins at a time. The others meanwhile read further windows into slots, and leave those for
/// it to deliver. The two routes thus share the bytes by their speed on this file and node.
class Backlog {
 public:
  Backlog(const Sizing& sizing, const std::optional<NumaNode>& numa);

  /// Queues a new job, or one whose read has landed.
  void push(std::unique_ptr<Job> job);
  bool has_runnable() { return next_queue() != nullptr; }
  /// The next job that can have all that it needs, with that leased to it; or null.
  std::unique_ptr<Job> pop();
  bool is_pinning() const { return pinning_ != nullptr; }
  /// Says that the job has no more calls to make to the device.
  void delivered(const Job& job);
  /// Takes back what `pop` leased.
  void release(const Job& job);
  /// Removes a transfer's jobs that have not started.
  std::vector<std::unique_ptr<Job>> withdraw(const Ledger& ledger);

 private:
  struct Queue {
    std::deque<std::unique_ptr<Job>> waiting;
    unsigned running = 0;
  };

  Queue& queue_of(const Job& job);
  Queue* next_queue();
  bool can_start(const Queue& queue) const;

  const Sizing& sizing_;
  SlotPool slots_;
  const Job* pinning_ = nullptr;
  Queue landed_;
  Queue cached_;
  Queue mapped_;
  std::map<std::uint64_t, Queue> drives_;
};

}  // namespace headrace
