#include "engine/scheduler.hpp"

#include <algorithm>
#include <climits>

namespace headrace::engine {
namespace {

// The kernel lets one thread at a time write a file's cached pages, and the others spin, which
// slows that one. A second chunk is enough to overlap the copy from the device.
constexpr unsigned max_cached_writes = 2;
// A drive needs a second chunk while the first is on its way to the device.
constexpr unsigned min_drive_depth = 2;
// A few idle queues are kept, since making one anew would cost each small write three allocations.
constexpr std::size_t kept_write_queues = 4;

// Only a file has the kernel's lock, so any number of threads may write plain memory.
unsigned max_writes_to(storage::Store& store) {
  return store.page_cache() != nullptr ? max_cached_writes : UINT_MAX;
}

}  // namespace

Scheduler::Scheduler(const Sizing& sizing, const std::optional<node::NumaNode>& numa)
    : sizing_(sizing),
      host_slots_(sizing.slots, sizing.slot_size, numa),
      spare_slots_(sizing.spare_slots, sizing.slot_size, numa),
      device_slots_(sizing.device_slots) {
  if (sizing.prefer_mapped) spare_slots_.forgo_pinning();
  host_slots_.divide(sizing.divided_slots, sizing.subslot_size);
}

Scheduler::Queue& Scheduler::queue_of(const ChunkTask& task) {
  if (task.chunk.route == Route::remote) return servers_[task.store->remote()->server()];
  if (task.is_uncached() || task.chunk.is_cold)
    return drives_[{task.store->traits().drive, task.direction()}];
  if (task.direction() == Direction::write) return cached_writes_[task.store];
  return task.chunk.route == Route::mapped ? mapped_ : cached_;
}

SlotPool& Scheduler::pool_of(const ChunkTask& task) {
  if (task.chunk.route == Route::direct) return device_slots_;
  if (const Slot* slot = task.lease.slot)
    return spare_slots_.owns(slot) ? spare_slots_ : host_slots_;
  // A server may hold a slot for seconds, so remote chunks leave a quarter of the slots to local
  // storage.
  const bool is_tight = host_slots_.leased() >= sizing_.slots - sizing_.slots / 4;
  return task.chunk.route == Route::remote && is_tight ? spare_slots_ : host_slots_;
}

void Scheduler::push(std::unique_ptr<ChunkTask> task) {
  Queue& queue = task->steps_begun > 0 ? begun_ : queue_of(*task);
  const auto is_urgent = [](const auto& each) { return each->state->config().is_urgent; };
  auto& waiting = queue.waiting;
  const auto place = is_urgent(task) ? std::ranges::find_if_not(waiting, is_urgent) : waiting.end();
  waiting.insert(place, std::move(task));
}

std::uint64_t Scheduler::hold(ChunkTasks tasks) {
  for (const auto& task : tasks) task->state->set_stream_idle_since(Clock::time_point::max());
  held_[holds_] = std::move(tasks);
  return holds_++;
}

void Scheduler::resume(std::uint64_t hold) {
  auto held = held_.extract(hold);
  if (held.empty()) return;
  const auto now = Clock::now();
  for (auto& task : held.mapped()) {
    task->state->set_stream_idle_since(now);
    push(std::move(task));
  }
}

bool Scheduler::fits_subslot(const ChunkTask& task) const {
  const Chunk& chunk = task.chunk;
  return chunk.route == Route::cached && task.direction() == Direction::read &&
         (!chunk.frames || chunk.gpu_decodes) && chunk.size() <= sizing_.subslot_size;
}

bool Scheduler::has_slot_for(const ChunkTask& task) {
  if (!task.needs_slot()) return true;
  return fits_subslot(task) ? host_slots_.has_free_subslot() : pool_of(task).has_free();
}

bool Scheduler::can_start(const Queue& queue) {
  return !queue.waiting.empty() && has_slot_for(*queue.waiting.front());
}

Scheduler::Queue* Scheduler::next_server() {
  Queue* least_busy = nullptr;
  for (auto& [server, queue] : servers_) {
    if (!can_start(queue) || queue.running >= queue.waiting.front()->store->remote()->depth())
      continue;
    if (least_busy == nullptr || queue.running < least_busy->running) least_busy = &queue;
  }
  return least_busy;
}

Scheduler::Queue* Scheduler::next_cached_write() {
  for (auto& [store, queue] : cached_writes_) {
    if (can_start(queue) && queue.running < max_writes_to(*queue.waiting.front()->store))
      return &queue;
  }
  return nullptr;
}

// The drives that have reads share the queue depth, since more slots in use at once spill from the
// CPU's cache. DMA does not pass through that cache, and writes gain from their depth.
unsigned Scheduler::depth_of(const Queue& drive) const {
  const ChunkTask& next = *drive.waiting.front();
  if (next.chunk.route == Route::direct || next.direction() == Direction::write)
    return sizing_.queue_depth;
  const auto busy = std::ranges::count_if(drives_, [&](const auto& each) {
    return each.first.second == Direction::read && !each.second.waiting.empty();
  });
  return std::max(std::min(min_drive_depth, sizing_.queue_depth),
                  sizing_.queue_depth / static_cast<unsigned>(busy));
}

Scheduler::Queue* Scheduler::next_queue() {
  if (!begun_.waiting.empty() && !is_pinning()) return &begun_;
  if (Queue* server = next_server()) return server;

  // A drive comes before the page cache, since it is slower and costs a thread almost nothing. But
  // its reads hold slots for long, so they leave half of the slots to the page cache if that has
  // work. Reads that fill the page cache hold a thread each, and leave it half of those.
  Queue* least_busy = nullptr;
  unsigned reading = 0;
  for (auto& [drive, queue] : drives_) {
    reading += queue.running;
    if (!can_start(queue) || queue.running >= depth_of(queue)) continue;
    if (least_busy == nullptr || queue.running < least_busy->running) least_busy = &queue;
  }
  if (least_busy != nullptr) {
    const bool holds_threads = least_busy->waiting.front()->chunk.is_cold;
    if (cached_.waiting.empty() || reading < (holds_threads ? sizing_.threads : sizing_.slots) / 2)
      return least_busy;
  }

  if (Queue* write = next_cached_write()) return write;
  if (!is_pinning() && can_start(mapped_) && mapped_.running < Sizing::windows) return &mapped_;
  if (!cached_.waiting.empty()) return can_start(cached_) ? &cached_ : nullptr;
  const bool can_give_way =
      is_pinning() && can_start(mapped_) && !mapped_.waiting.front()->state->config().require;
  return can_give_way ? &mapped_ : nullptr;
}

std::unique_ptr<ChunkTask> Scheduler::pop() {
  Queue* queue = next_queue();
  return queue == nullptr ? nullptr : start(*queue, 0);
}

std::unique_ptr<ChunkTask> Scheduler::pop_for(const TransferState& state) {
  constexpr std::ptrdiff_t near = 64;
  const auto pop_from = [&](Queue& queue) -> std::unique_ptr<ChunkTask> {
    const auto first = queue.waiting.begin();
    const auto last = first + std::min(near, std::ssize(queue.waiting));
    const auto own = std::find_if(first, last, [&](auto& task) { return task->state == &state; });
    return own != last && has_slot_for(**own) ? start(queue, own - first) : nullptr;
  };
  // The caller's own thread does the waiting, so a queue's depth is no limit here.
  for (auto& [store, queue] : cached_writes_) {
    if (auto task = pop_from(queue)) return task;
  }
  for (auto& [drive, queue] : drives_) {
    if (auto task = pop_from(queue)) return task;
  }
  return pop_from(cached_);
}

std::unique_ptr<ChunkTask> Scheduler::start(Queue& queue, std::ptrdiff_t position) {
  const auto place = queue.waiting.begin() + position;
  auto task = std::move(*place);
  queue.waiting.erase(place);
  if (task->steps_begun > 0) return task;
  task->timing.depth = ++queue.running;
  if (task->needs_slot())
    task->lease = fits_subslot(*task) ? host_slots_.lease_subslot() : pool_of(*task).lease();
  if (&queue == &mapped_ && sizing_.prefer_mapped) {
    task->gives_way = is_pinning();
    if (!task->gives_way) pinning_ = task.get();
  }
  return task;
}

void Scheduler::delivered(const ChunkTask& task) {
  if (pinning_ == &task) pinning_ = nullptr;
}

void Scheduler::release(const ChunkTask& task) {
  delivered(task);
  --queue_of(task).running;
  if (task.lease.slot != nullptr) pool_of(task).release(task.lease);
  forget_idle_files();
}

PoolUse Scheduler::pool_use(DeviceId device) const {
  const auto bytes = [&](std::size_t (SlotPool::*count)() const) {
    return ((host_slots_.*count)() + (spare_slots_.*count)() + (device_slots_.*count)()) *
           sizing_.slot_size;
  };
  // Spare slots, and those on the device, take no memory until they are used.
  return {to_string(device),
          (sizing_.slots + spare_slots_.peak() + device_slots_.peak()) * sizing_.slot_size,
          bytes(&SlotPool::leased), bytes(&SlotPool::peak)};
}

void Scheduler::forget_idle_files() {
  if (cached_writes_.size() <= kept_write_queues) return;
  std::erase_if(cached_writes_, [](const auto& each) {
    return each.second.running == 0 && each.second.waiting.empty();
  });
}

ChunkTasks Scheduler::withdraw(const TransferState& state) {
  ChunkTasks withdrawn;
  const auto sweep = [&](auto& tasks) {
    for (auto& task : tasks) {
      if (task->state == &state) withdrawn.push_back(std::move(task));
    }
    std::erase(tasks, nullptr);
  };
  sweep(cached_.waiting);
  sweep(mapped_.waiting);
  for (auto& [drive, queue] : drives_) sweep(queue.waiting);
  for (auto& [server, queue] : servers_) sweep(queue.waiting);
  for (auto& [store, queue] : cached_writes_) sweep(queue.waiting);
  for (auto& [hold, tasks] : held_) sweep(tasks);
  forget_idle_files();
  return withdrawn;
}

}  // namespace headrace::engine
