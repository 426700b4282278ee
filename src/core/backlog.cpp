#include "backlog.hpp"

#include <algorithm>

namespace headrace {
namespace {

bool needs_slot(const Chunk& chunk) { return chunk.route != Route::mapped && !chunk.in_place; }

}  // namespace

Backlog::Backlog(const Sizing& sizing, const std::optional<NumaNode>& numa)
    : sizing_(sizing), slots_(sizing.slots, sizing.slot_size, numa) {}

Backlog::Queue& Backlog::queue_of(const Job& job) {
  if (job.chunk.route == Route::staged) return drives_[job.store->traits().drive];
  return job.chunk.route == Route::mapped ? mapped_ : cached_;
}

void Backlog::push(std::unique_ptr<Job> job) {
  Queue& queue = job->landed ? landed_ : queue_of(*job);
  queue.waiting.push_back(std::move(job));
}

bool Backlog::can_start(const Queue& queue) const {
  return !queue.waiting.empty() && (slots_.has_free() || !needs_slot(queue.waiting.front()->chunk));
}

Backlog::Queue* Backlog::next_queue() {
  if (!landed_.waiting.empty() && !is_pinning()) return &landed_;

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

  if (!is_pinning() && can_start(mapped_) && mapped_.running < Sizing::windows) return &mapped_;
  if (!cached_.waiting.empty()) return can_start(cached_) ? &cached_ : nullptr;
  const bool can_give_way =
      is_pinning() && can_start(mapped_) && mapped_.waiting.front()->ledger->may_reroute();
  return can_give_way ? &mapped_ : nullptr;
}

std::unique_ptr<Job> Backlog::pop() {
  Queue* queue = next_queue();
  if (queue == nullptr) return nullptr;
  auto job = std::move(queue->waiting.front());
  queue->waiting.pop_front();
  if (!job->landed) {
    ++queue->running;
    if (needs_slot(job->chunk)) job->slot = slots_.lease();
  }
  if (queue == &mapped_ && sizing_.prefer_mapped) {
    // Below a slot's size, copying costs less than a window's fixed price.
    const bool small = job->chunk.extent.size < sizing_.slot_size;
    job->gives_way = is_pinning() || (small && job->ledger->may_reroute());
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
  if (job.slot != nullptr) slots_.release(job.slot);
}

std::vector<std::unique_ptr<Job>> Backlog::withdraw(const Ledger& ledger) {
  std::vector<std::unique_ptr<Job>> withdrawn;
  const auto sweep = [&](Queue& queue) {
    for (auto& job : queue.waiting) {
      if (job->ledger == &ledger) withdrawn.push_back(std::move(job));
    }
    std::erase(queue.waiting, nullptr);
  };
  sweep(cached_);
  sweep(mapped_);
  for (auto& [drive, queue] : drives_) sweep(queue);
  return withdrawn;
}

}  // namespace headrace
