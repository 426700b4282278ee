#include "backlog.hpp"

#include <algorithm>

namespace headrace {
namespace {

// The kernel lets one thread at a time write a file's cached pages, and the others spin, which
// slows that one. A second chunk is enough to overlap the copy from the device.
constexpr unsigned most_cached_writes = 2;
// Making a file's queue anew would cost each small write three allocations.
constexpr std::size_t kept_write_queues = 4;

}  // namespace

Backlog::Backlog(const Sizing& sizing, const std::optional<NumaNode>& numa)
    : sizing_(sizing),
      host_slots_(sizing.slots, sizing.slot_size, numa),
      spare_slots_(sizing.spare_slots, sizing.slot_size, numa),
      device_slots_(sizing.device_slots) {
  if (sizing.prefer_mapped) spare_slots_.forgo_pinning();
  host_slots_.divide(sizing.divided_slots, sizing.part_size);
}

Backlog::Queue& Backlog::queue_of(const Job& job) {
  if (job.chunk.route == Route::remote) return servers_[job.store->remote()->server()];
  if (job.is_uncached()) return drives_[{job.store->traits().drive, job.direction()}];
  if (job.direction() == Direction::write) return cached_writes_[job.store];
  return job.chunk.route == Route::mapped ? mapped_ : cached_;
}

SlotPool& Backlog::pool_of(const Job& job) {
  if (job.chunk.route == Route::direct) return device_slots_;
  if (const Slot* slot = job.lease.slot)
    return spare_slots_.owns(slot) ? spare_slots_ : host_slots_;
  // A server may hold its slots for seconds, so it leaves some to the node's own storage.
  const bool is_tight = host_slots_.leased() >= sizing_.slots - sizing_.slots / 4;
  return job.chunk.route == Route::remote && is_tight ? spare_slots_ : host_slots_;
}

void Backlog::push(std::unique_ptr<Job> job) {
  Queue& queue = job->steps_begun > 0 ? begun_ : queue_of(*job);
  queue.waiting.push_back(std::move(job));
}

std::uint64_t Backlog::hold(Jobs jobs) {
  for (const auto& job : jobs) job->ledger->set_stream_idle_since(Clock::time_point::max());
  held_[holds_] = std::move(jobs);
  return holds_++;
}

void Backlog::admit(std::uint64_t hold) {
  auto held = held_.extract(hold);
  if (held.empty()) return;
  const auto now = Clock::now();
  for (auto& job : held.mapped()) {
    job->ledger->set_stream_idle_since(now);
    push(std::move(job));
  }
}

bool Backlog::fits_part(const Job& job) const {
  const Chunk& chunk = job.chunk;
  return chunk.route == Route::cached && job.direction() == Direction::read && !chunk.frames &&
         chunk.size() <= sizing_.part_size;
}

bool Backlog::has_slot_for(const Job& job) {
  if (!job.needs_slot()) return true;
  return fits_part(job) ? host_slots_.has_free_part() : pool_of(job).has_free();
}

bool Backlog::can_start(const Queue& queue) {
  return !queue.waiting.empty() && has_slot_for(*queue.waiting.front());
}

Backlog::Queue* Backlog::next_server() {
  Queue* idlest = nullptr;
  for (auto& [server, queue] : servers_) {
    if (!can_start(queue) || queue.running >= queue.waiting.front()->store->remote()->depth())
      continue;
    if (idlest == nullptr || queue.running < idlest->running) idlest = &queue;
  }
  return idlest;
}

Backlog::Queue* Backlog::next_queue() {
  if (!begun_.waiting.empty() && !is_pinning()) return &begun_;
  if (Queue* server = next_server()) return server;

  // A drive comes before the page cache, as it is slower and costs a thread almost nothing. But
  // its reads hold slots for long, so they leave half of them to a page cache that has work.
  Queue* idlest = nullptr;
  unsigned reading = 0;
  for (auto& [drive, queue] : drives_) {
    reading += queue.running;
    if (queue.running >= sizing_.queue_depth || !can_start(queue)) continue;
    if (idlest == nullptr || queue.running < idlest->running) idlest = &queue;
  }
  if (idlest != nullptr && (cached_.waiting.empty() || reading < sizing_.slots / 2)) return idlest;

  for (auto& [store, queue] : cached_writes_) {
    if (queue.running < most_cached_writes && can_start(queue)) return &queue;
  }
  if (!is_pinning() && can_start(mapped_) && mapped_.running < Sizing::windows) return &mapped_;
  if (!cached_.waiting.empty()) return can_start(cached_) ? &cached_ : nullptr;
  const bool can_give_way =
      is_pinning() && can_start(mapped_) && !mapped_.waiting.front()->ledger->terms().require;
  return can_give_way ? &mapped_ : nullptr;
}

std::unique_ptr<Job> Backlog::pop() {
  Queue* queue = next_queue();
  return queue == nullptr ? nullptr : start(*queue, 0);
}

std::unique_ptr<Job> Backlog::pop_for(const Ledger& ledger) {
  constexpr std::ptrdiff_t near = 64;
  const auto pop_from = [&](Queue& queue) -> std::unique_ptr<Job> {
    const auto first = queue.waiting.begin();
    const auto last = first + std::min(near, std::ssize(queue.waiting));
    const auto own = std::find_if(first, last, [&](auto& job) { return job->ledger == &ledger; });
    return own != last && has_slot_for(**own) ? start(queue, own - first) : nullptr;
  };
  if (!ledger.terms().is_brief) return pop_from(cached_);
  // The caller's own thread does the waiting, so a queue's depth is no limit here.
  for (auto& [store, queue] : cached_writes_) {
    if (auto job = pop_from(queue)) return job;
  }
  for (auto& [drive, queue] : drives_) {
    if (auto job = pop_from(queue)) return job;
  }
  return pop_from(cached_);
}

std::unique_ptr<Job> Backlog::start(Queue& queue, std::ptrdiff_t position) {
  const auto place = queue.waiting.begin() + position;
  auto job = std::move(*place);
  queue.waiting.erase(place);
  if (job->steps_begun > 0) return job;
  job->timing.depth = ++queue.running;
  if (job->needs_slot())
    job->lease = fits_part(*job) ? host_slots_.lease_part() : pool_of(*job).lease();
  if (&queue == &mapped_ && sizing_.prefer_mapped) {
    job->gives_way = is_pinning();
    if (!job->gives_way) pinning_ = job.get();
  }
  return job;
}

void Backlog::delivered(const Job& job) {
  if (pinning_ == &job) pinning_ = nullptr;
}

void Backlog::release(const Job& job) {
  delivered(job);
  --queue_of(job).running;
  if (job.lease.slot != nullptr) pool_of(job).release(job.lease);
  forget_idle_files();
}

PoolUse Backlog::pool_use(DeviceId device) const {
  const auto bytes = [&](std::size_t (SlotPool::*count)() const) {
    return ((host_slots_.*count)() + (spare_slots_.*count)() + (device_slots_.*count)()) *
           sizing_.slot_size;
  };
  // Spare slots, and those on the device, take no memory until they are used.
  return {to_string(device),
          (sizing_.slots + spare_slots_.peak() + device_slots_.peak()) * sizing_.slot_size,
          bytes(&SlotPool::leased), bytes(&SlotPool::peak)};
}

void Backlog::forget_idle_files() {
  if (cached_writes_.size() <= kept_write_queues) return;
  std::erase_if(cached_writes_, [](const auto& each) {
    return each.second.running == 0 && each.second.waiting.empty();
  });
}

Jobs Backlog::withdraw(const Ledger& ledger) {
  Jobs withdrawn;
  const auto sweep = [&](auto& jobs) {
    for (auto& job : jobs) {
      if (job->ledger == &ledger) withdrawn.push_back(std::move(job));
    }
    std::erase(jobs, nullptr);
  };
  sweep(cached_.waiting);
  sweep(mapped_.waiting);
  for (auto& [drive, queue] : drives_) sweep(queue.waiting);
  for (auto& [server, queue] : servers_) sweep(queue.waiting);
  for (auto& [store, queue] : cached_writes_) sweep(queue.waiting);
  for (auto& [hold, jobs] : held_) sweep(jobs);
  forget_idle_files();
  return withdrawn;
}

}  // namespace headrace
