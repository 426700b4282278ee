#include "pipeline.hpp"

#include <algorithm>

#include "threads.hpp"

namespace headrace {
namespace {

// Where a job's whole extent lands.
std::span<std::byte> buffer_of(const Job& job) {
  const Chunk& chunk = job.chunk;
  if (chunk.in_place) return {chunk.pieces.front().first_target(), chunk.extent.size};
  return job.slot->bytes.first(chunk.extent.size);
}

void read_cached(const Job& job) {
  if (!job.chunk.in_place) return job.store->read(job.chunk.extent.offset, buffer_of(job));
  for (const Piece& piece : job.chunk.pieces) {
    job.store->read(piece.begin(), {piece.first_target(), piece.bytes()});
  }
}

std::uint64_t storage_bytes(const Job& job) {
  const Chunk& chunk = job.chunk;
  if (chunk.in_place) return chunk.bytes();
  return std::min(chunk.extent.end(), job.store->traits().size) - chunk.extent.offset;
}

}  // namespace

Pipeline::Pipeline(std::unique_ptr<Device> device, Sizing sizing)
    : device_(std::move(device)),
      sizing_(std::move(sizing)),
      backlog_(sizing_, device_->traits().numa) {
  try {
    threads_.reserve(sizing_.threads + 1);
    threads_.push_back(start_thread("headrace-fence", sizing_.cpus, [this] { retire(); }));
    for (unsigned i = 0; i < sizing_.threads; ++i) {
      threads_.push_back(start_thread("headrace-copy", sizing_.cpus, [this] { work(); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pipeline::~Pipeline() { stop(); }

void Pipeline::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  runnable_.notify_all();
  fence_queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Pipeline::submit(std::span<const Piece> pieces, const ChooseRoute& choose, Store& store,
                      Ledger& ledger) {
  const PlanLimits limits{sizing_.slot_size, sizing_.window_size, store.traits().alignment,
                          device_->traits().id.is_host()};
  Plan plan = make_plan(pieces, limits, choose);
  std::vector<std::unique_ptr<Job>> jobs(plan.size());
  std::ranges::generate(jobs, [] { return std::make_unique<Job>(); });
  ledger.open(plan);
  const std::lock_guard lock(mutex_);
  for (std::size_t i = 0; i < plan.size(); ++i) {
    jobs[i]->chunk = std::move(plan[i]);
    jobs[i]->ledger = &ledger;
    jobs[i]->store = &store;
    backlog_.push(std::move(jobs[i]));
  }
  runnable_.notify_one();
}

void Pipeline::withdraw(Ledger& ledger) {
  std::unique_lock lock(mutex_);
  const auto jobs = backlog_.withdraw(ledger);
  runnable_.notify_one();
  lock.unlock();
  for (const auto& job : jobs) ledger.close(job->chunk);
}

void Pipeline::work() {
  for (;;) {
    std::unique_ptr<Job> job;
    {
      std::unique_lock lock(mutex_);
      while (!stopping_ && !(job = backlog_.pop())) runnable_.wait(lock);
      if (!job) return;
      // Each worker wakes the next, so only as many wake as have work.
      if (backlog_.has_runnable()) runnable_.notify_one();
    }
    if (job->ledger->error()) {
      finish(std::move(job), false);
      continue;
    }
    try {
      advance(job);
    } catch (...) {
      recover(*job, std::current_exception());
      finish(std::move(job), false);
    }
  }
}

// Takes the job as far as it can go without waiting, and passes it on. If it throws, it has not.
void Pipeline::advance(std::unique_ptr<Job>& job) {
  const Chunk& chunk = job->chunk;
  if (job->gives_way) {
    resubmit_cached(*job);
    return finish(std::move(job), false);
  }
  if (chunk.route == Route::mapped) {
    job->window = job->store->map(chunk.extent);
    const Landing window{job->window.bytes(), chunk.extent.offset, true};
    job->window_pin = device_->pin(window);
    job->fence = device_->deliver(window, chunk.pieces);
  } else {
    if (job->read_error) std::rethrow_exception(std::exchange(job->read_error, nullptr));
    if (!job->landed) {
      if (chunk.route == Route::staged) return start_staged_read(job);
      read_cached(*job);
      if (leave_to_pinning_worker(job)) return;
    }
    if (!chunk.in_place) deliver_slot(*job);
  }
  if (!job->fence) return finish(std::move(job), true);
  const std::lock_guard lock(mutex_);
  backlog_.delivered(*job);
  fenced_.push_back(std::move(job));
  fence_queued_.notify_one();
}

bool Pipeline::leave_to_pinning_worker(std::unique_ptr<Job>& job) {
  if (!sizing_.prefer_mapped) return false;
  const std::lock_guard lock(mutex_);
  if (!backlog_.is_pinning()) return false;
  job->landed = true;
  backlog_.push(std::move(job));
  return true;
}

void Pipeline::resubmit_cached(const Job& job) {
  submit(job.chunk.pieces, [](Extent) { return Route::cached; }, *job.store, *job.ledger);
}

void Pipeline::start_staged_read(std::unique_ptr<Job>& job) {
  Job* reading = job.get();
  reading->store->start_read(reading->chunk.extent.offset, buffer_of(*reading),
                             [this, reading](std::exception_ptr error) {
                               reading->landed = true;
                               reading->read_error = std::move(error);
                               const std::lock_guard lock(mutex_);
                               backlog_.push(std::unique_ptr<Job>(reading));
                               runnable_.notify_one();
                             });
  static_cast<void>(job.release());  // NOLINT(bugprone-unused-return-value): the completion owns it
}

void Pipeline::deliver_slot(Job& job) {
  Slot& slot = *job.slot;
  if (!std::exchange(slot.pin_tried, true)) {
    try {
      slot.pin = device_->pin({slot.bytes});
    } catch (const Refusal& refusal) {
      slot.pin_refusal = refusal.reason();
    }
  }
  if (slot.pin_refusal) job.ledger->tally().fallback(*slot.pin_refusal);
  job.fence = device_->deliver({buffer_of(job), job.chunk.extent.offset}, job.chunk.pieces);
}

// A chunk whose route was refused goes again through the page cache, which always works.
// Any other error fails the transfer.
void Pipeline::recover(Job& job, const std::exception_ptr& error) {
  try {
    try {
      std::rethrow_exception(error);
    } catch (const Refusal& refusal) {
      if (!job.ledger->may_reroute() || job.chunk.route == Route::cached) throw;
      job.ledger->tally().fallback(refusal.reason());
      resubmit_cached(job);
    }
  } catch (...) {
    job.ledger->fail(std::current_exception());
  }
}

void Pipeline::retire() {
  for (;;) {
    std::unique_lock lock(mutex_);
    fence_queued_.wait(lock, [&] { return stopping_ || !fenced_.empty(); });
    if (fenced_.empty()) return;
    auto job = std::move(fenced_.front());
    fenced_.pop_front();
    lock.unlock();
    bool delivered = true;
    try {
      job->fence->wait();
    } catch (...) {
      delivered = false;
      job->ledger->fail(std::current_exception());
    }
    finish(std::move(job), delivered);
  }
}

void Pipeline::finish(std::unique_ptr<Job> job, bool delivered) {
  job->fence.reset();
  job->window_pin.reset();
  job->window = {};
  {
    const std::lock_guard lock(mutex_);
    backlog_.release(*job);
    if (backlog_.has_runnable()) runnable_.notify_one();
  }
  if (delivered)
    job->ledger->tally().count(job->chunk.route, job->chunk.bytes(), storage_bytes(*job));
  job->ledger->close(job->chunk);
}

}  // namespace headrace
