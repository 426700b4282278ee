// Decides which chunk task runs next, and leases the slots and windows that tasks need.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "engine/chunk_task.hpp"
#include "engine/sizing.hpp"
#include "headrace/stats.hpp"

namespace headrace::engine {

using ChunkTasks = std::vector<std::unique_ptr<ChunkTask>>;

/// Keeps a queue for each route that reads the page cache, one for each file that is written
/// through the page cache, and one for each drive and server, so that all are busy at once. Not
/// thread-safe.
///
/// Pinning a window blocks every other call to the device. So with Sizing::prefer_mapped, one
/// worker pins at a time. Meanwhile further mapped chunks *give way*: other workers read them into
/// slots, and leave them queued until the pinning ends. The two routes thus share the bytes
/// according to their speed on this file and node.
class Scheduler {
 public:
  Scheduler(const Sizing& sizing, const std::optional<node::NumaNode>& numa);

  /// Queues a new task, or one that has taken its first step.
  void push(std::unique_ptr<ChunkTask> task);
  /// Holds new tasks back until `resume` is called with the number that this returns.
  std::uint64_t hold(ChunkTasks tasks);
  /// Queues held tasks, once the work on their caller's stream has ended.
  void resume(std::uint64_t hold);

  bool has_runnable() { return next_queue() != nullptr; }
  /// Takes the next task that can have the slot that it needs, and leases that slot. Null if none
  /// can.
  std::unique_ptr<ChunkTask> pop();
  /// Like `pop`, but only among one transfer's new tasks that are near the front of a queue for a
  /// drive or for the route `cached`.
  std::unique_ptr<ChunkTask> pop_for(const TransferState& state);

  bool is_pinning() const { return pinning_ != nullptr; }
  /// Records that the task has no more calls to make to the device, so that another may pin.
  void delivered(const ChunkTask& task);
  /// Takes back the task's slot and its place in its queue.
  void release(const ChunkTask& task);
  /// Removes a transfer's tasks that have not started.
  ChunkTasks withdraw(const TransferState& state);

  PoolUse pool_use(DeviceId device) const;

 private:
  struct Queue {
    std::deque<std::unique_ptr<ChunkTask>> waiting;
    unsigned running = 0;
  };

  Queue& queue_of(const ChunkTask& task);
  SlotPool& pool_of(const ChunkTask& task);
  Queue* next_server();
  Queue* next_cached_write();
  unsigned depth_of(const Queue& drive) const;
  Queue* next_queue();
  bool fits_subslot(const ChunkTask& task) const;
  bool has_slot_for(const ChunkTask& task);
  bool can_start(const Queue& queue);
  std::unique_ptr<ChunkTask> start(Queue& queue, std::ptrdiff_t position);
  void forget_idle_files();

  const Sizing& sizing_;
  SlotPool host_slots_;
  SlotPool spare_slots_;
  SlotPool device_slots_;
  const ChunkTask* pinning_ = nullptr;
  Queue begun_;
  Queue cached_;
  Queue mapped_;
  std::map<const storage::Store*, Queue> cached_writes_;
  // By drive and direction, so that a checkpoint's writes and a dataset's reads do not queue behind
  // each other.
  std::map<std::pair<std::uint64_t, Direction>, Queue> drives_;
  std::map<std::uint64_t, Queue> servers_;
  std::map<std::uint64_t, ChunkTasks> held_;
  std::uint64_t holds_ = 0;
};

}  // namespace headrace::engine
