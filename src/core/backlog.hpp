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
  bool landed = false;  ///< Its staged read has ended, with `read_error`.
  std::exception_ptr read_error;
  std::unique_ptr<Fence> fence;
};

/// A queue for each route, and for staged reads one for each drive, so that all run at once.
/// Not thread-safe.
class Backlog {
 public:
  Backlog(const Sizing& sizing, const std::optional<NumaNode>& numa);

  /// Queues a new job, or one whose read has landed.
  void push(std::unique_ptr<Job> job);
  bool has_runnable() { return next_queue() != nullptr; }
  /// The next job that can have all that it needs, with that leased to it; or null.
  std::unique_ptr<Job> pop();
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
  Queue landed_;
  Queue cached_;
  Queue mapped_;
  std::map<std::uint64_t, Queue> drives_;
};

}  // namespace headrace
