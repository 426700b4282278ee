#include "pipeline.hpp"

#include <algorithm>

#include "decode_queue.hpp"
#include "threads.hpp"

namespace headrace {

Pipeline::Caller::Caller(Pipeline& pipeline, const Ledger& ledger)
    : pipeline_(pipeline), ledger_(ledger), since_(pipeline.meter_.begin_wait(ledger)) {
  ++pipeline_.callers_;
}

Pipeline::Caller::~Caller() {
  --pipeline_.callers_;
  if (since_) pipeline_.meter_.end_wait(ledger_, *since_);
}

Pipeline::Pipeline(std::unique_ptr<Device> device, Sizing sizing, Meter meter)
    : device_(std::move(device)),
      sizing_(std::move(sizing)),
      meter_(meter),
      decoder_(device_->traits().id.is_host() || sizing_.decode_lanes == 0
                   ? nullptr
                   : std::make_unique<DecodeQueue>(*device_, sizing_)),
      backlog_(sizing_, device_->traits().numa) {
  doorbell_->pipeline = this;
  if (meter_.traces()) device_->time_phases();
  try {
    Counters::shared().watch_pool(this, [this] {
      const std::lock_guard lock(mutex_);
      return backlog_.pool_use(device_->traits().id);
    });
    threads_.reserve(sizing_.threads + 2);
    threads_.push_back(start_thread("headrace-fence", sizing_.cpus, [this] { retire(copying_); }));
    if (decoder_) {
      threads_.push_back(
          start_thread("headrace-decode", sizing_.cpus, [this] { retire(decoding_); }));
    }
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
  Counters::shared().forget_pool(this);
  {
    const std::scoped_lock lock(doorbell_->mutex, mutex_);
    doorbell_->pipeline = nullptr;
    stopping_ = true;
  }
  runnable_.notify_all();
  copying_.queued.notify_all();
  decoding_.queued.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

unsigned Pipeline::spare_threads() const {
  return sizing_.threads -
         static_cast<unsigned>(std::min<std::size_t>(open_jobs_, sizing_.threads - 1));
}

Jobs Pipeline::open(Plan plan, Store& store, Ledger& ledger, DecodeQueue* decoder) {
  Jobs jobs(plan.size());
  std::ranges::generate(jobs, [] { return std::make_unique<Job>(); });
  ledger.open(plan);
  open_jobs_ += jobs.size();
  for (std::size_t i = 0; i < plan.size(); ++i) {
    jobs[i]->chunk = std::move(plan[i]);
    jobs[i]->ledger = &ledger;
    jobs[i]->store = &store;
    if (jobs[i]->chunk.frames) jobs[i]->decoder = decoder;
  }
  return jobs;
}

void Pipeline::submit(Plan plan, Store& store, Ledger& ledger, bool start_here) {
  const auto stream = ledger.terms().stream;
  const bool must_wait = stream && !device_->is_idle(*stream);
  Jobs jobs = open(std::move(plan), store, ledger, decoder_.get());
  if (must_wait) return queue_after_stream(std::move(jobs), ledger);
  std::unique_lock lock(mutex_);
  const bool leaves_to_watch =
      is_watched_ && ledger.terms().is_brief && jobs.size() == 1 && !backlog_.has_runnable();
  for (auto& job : jobs) backlog_.push(std::move(job));
  auto first = start_here ? backlog_.pop_for(ledger) : nullptr;
  const bool has_more = !leaves_to_watch && backlog_.has_runnable();
  lock.unlock();
  // A brief transfer would be over before each worker had woken the next.
  const bool wants_many = jobs.size() > (ledger.terms().is_brief ? 2 : sizing_.threads);
  if (has_more) wants_many ? runnable_.notify_all() : runnable_.notify_one();
  if (!first) return;
  const Caller caller(*this, ledger);
  run(std::move(first), Runner::caller);
}

// Waiting on the host leaves the device's own streams free for other transfers.
void Pipeline::queue_after_stream(Jobs jobs, Ledger& ledger) {
  std::unique_lock lock(mutex_);
  const std::uint64_t hold = backlog_.hold(std::move(jobs));
  lock.unlock();
  device_->after(*ledger.terms().stream, [doorbell = doorbell_, hold] {
    const std::lock_guard ringing(doorbell->mutex);
    if (doorbell->pipeline == nullptr) return;
    const std::lock_guard admitting(doorbell->pipeline->mutex_);
    doorbell->pipeline->backlog_.admit(hold);
    doorbell->pipeline->runnable_.notify_one();
  });
}

bool Pipeline::help(Ledger& ledger) {
  const bool is_brief = ledger.terms().is_brief;
  if (ledger.is_idle() || (!is_brief && !sizing_.has_spare_core)) return false;
  std::unique_lock lock(mutex_);
  auto job = backlog_.pop_for(ledger);
  if (!job) return false;
  callers_help_ |= is_brief;
  if (backlog_.has_runnable()) runnable_.notify_one();
  lock.unlock();
  run(std::move(job), is_brief ? Runner::caller : Runner::worker);
  return true;
}

void Pipeline::withdraw(Ledger& ledger) {
  std::unique_lock lock(mutex_);
  const Jobs jobs = backlog_.withdraw(ledger);
  runnable_.notify_one();
  lock.unlock();
  open_jobs_ -= jobs.size();
  for (const auto& job : jobs) ledger.close(job->chunk);
}

void Pipeline::work() {
  for (;;) {
    std::unique_ptr<Job> job;
    {
      std::unique_lock lock(mutex_);
      while (!stopping_ && !(job = backlog_.pop())) sleep(lock);
      if (!job) return;
      // Each worker wakes the next, so only as many wake as have work.
      if (backlog_.has_runnable()) runnable_.notify_one();
    }
    run(std::move(job), Runner::worker);
  }
}

// Waking a worker costs a caller more than a small chunk does, and is in vain if the caller then
// takes the chunk itself. While callers do, one worker looks in unasked, and none is woken.
void Pipeline::sleep(std::unique_lock<std::mutex>& lock) {
  constexpr std::chrono::microseconds watch_interval{500};
  if (is_watched_ || !std::exchange(callers_help_, false)) return runnable_.wait(lock);
  is_watched_ = true;
  runnable_.wait_for(lock, watch_interval);
  is_watched_ = false;
}

void Pipeline::run(std::unique_ptr<Job> job, Runner runner) {
  try {
    if (!job->ledger->error()) advance(job, runner);
  } catch (...) {
    recover(*job, std::current_exception());
  }
  if (job) finish(std::move(job), false);
}

// Takes the job as far as this thread should, and passes it on. If it throws, it has not.
void Pipeline::advance(std::unique_ptr<Job>& job, Runner runner) {
  if (job->gives_way) return reroute(*job, {Route::cached, job->chunk.not_direct});
  job->prepare_slot(*device_, sizing_.slot_size);
  while (job) {
    Meter::end_step(*job);
    if (job->error) std::rethrow_exception(std::exchange(job->error, nullptr));
    job->check_route();
    if (job->steps_begun == 2) return finish(std::move(job), true);
    const bool is_first = job->steps_begun++ == 0;
    if (is_first == (job->direction() == Direction::read)) {
      take_storage_step(job, runner);
    } else {
      take_device_step(job, runner);
    }
  }
}

void Pipeline::take_storage_step(std::unique_ptr<Job>& job, Runner runner) {
  meter_.begin_step(*job, Step::storage);
  if (job->is_uncached()) {
    const std::vector<Access> accesses = job->accesses();
    if (runner == Runner::caller && job->chunk.route == Route::staged && accesses.size() == 1) {
      return job->store->perform(accesses.front());
    }
    return start_accesses(std::move(job), accesses);
  }
  job->use_page_cache(*device_);
  Meter::end_step(*job);
  if (!sizing_.prefer_mapped || job->chunk.route == Route::mapped || job->steps_begun == 2) return;
  const std::lock_guard lock(mutex_);
  if (backlog_.is_pinning()) backlog_.push(std::move(job));
}

void Pipeline::start_accesses(std::unique_ptr<Job> job, const std::vector<Access>& accesses) {
  // Whoever ends last owns the job. This call counts too, so that the store outlives it.
  job->open_accesses = accesses.size() + 1;
  Job* const moving = job.release();
  const auto done = [this, moving](std::exception_ptr error, std::optional<Route> taken) {
    const std::lock_guard lock(mutex_);
    if (!moving->end_access(std::move(error), taken)) return;
    Meter::end_step(*moving);
    backlog_.push(std::unique_ptr<Job>(moving));
    runnable_.notify_one();
  };
  for (const Access& access : accesses) {
    try {
      moving->start(*device_, access, done);
    } catch (...) {
      done(std::current_exception(), std::nullopt);
    }
  }
  done(nullptr, std::nullopt);
}

void Pipeline::take_device_step(std::unique_ptr<Job>& job, Runner runner) {
  const bool is_brief = job->ledger->terms().is_brief;
  const bool is_short = is_brief && job->chunk.size() <= MiB;
  // Among so many threads, the one that sleeps on the fences would wake too late for each slot.
  // Parts are many, and share their fences.
  const bool is_pressed = job->chunk.route == Route::cached &&
                          job->direction() == Direction::read &&
                          (is_brief || job->lease.part.empty()) && is_crowded();
  meter_.begin_step(*job, Step::device);
  job->copy(*device_, runner == Runner::caller || is_short || is_pressed ? Hurry::yes : Hurry::no);
  if (!job->fence) return;
  const std::lock_guard lock(mutex_);
  backlog_.delivered(*job);
  copying_.jobs.push_back(std::move(job));
  copying_.queued.notify_one();
}

void Pipeline::reroute(const Job& job, Choice choice) {
  PlanLimits limits{sizing_.slot_size, sizing_.window_size, job.store->traits().alignment};
  if (job.chunk.frames) limits.frames = job.chunk.frames->frames;
  Jobs jobs =
      open(make_plan(job.direction(), job.chunk.pieces, limits, [&](Extent) { return choice; }),
           *job.store, *job.ledger, job.decoder);
  const std::lock_guard lock(mutex_);
  for (auto& each : jobs) backlog_.push(std::move(each));
  runnable_.notify_one();
}

// A chunk whose route was refused goes again by the next best, down to the page cache, which
// always works; or from a node's cache back to the server. Any other error fails the transfer.
void Pipeline::recover(const Job& job, const std::exception_ptr& error) {
  try {
    try {
      std::rethrow_exception(error);
    } catch (const Refusal& refusal) {
      const Route last_resort = job.store->remote() != nullptr ? Route::remote : Route::cached;
      if (job.ledger->terms().require || job.chunk.route == last_resort) throw;
      Counters::shared().count_retry(refusal.reason().code);
      Tally& tally = job.ledger->tally();
      if (job.chunk.route == Route::direct) {
        return reroute(job, {Route::staged, tally.not_direct(refusal.reason())});
      }
      tally.fallback(refusal.reason());
      reroute(job, {last_resort, job.chunk.not_direct});
    }
  } catch (...) {
    job.ledger->fail(std::current_exception());
  }
}

void Pipeline::retire(Fenced& fenced) {
  for (;;) {
    std::unique_lock lock(mutex_);
    fenced.queued.wait(lock, [&] { return stopping_ || !fenced.jobs.empty(); });
    if (fenced.jobs.empty()) return;
    auto job = std::move(fenced.jobs.front());
    fenced.jobs.pop_front();
    lock.unlock();
    bool goes_on = false;
    try {
      goes_on = wait_for_fence(*job);
    } catch (...) {
      job->ledger->fail(std::current_exception());
    }
    goes_on ? pass_on(std::move(job)) : finish(std::move(job), false);
  }
}

// Frames that the device rejects are read again. The CPU then decodes them, or names the fault.
bool Pipeline::wait_for_fence(Job& job) {
  const auto fence = std::exchange(job.fence, nullptr);
  try {
    fence->wait();
  } catch (const Refusal& refusal) {
    if (std::exchange(job.decoder, nullptr) == nullptr) throw;
    job.ledger->tally().fallback(refusal.reason());
    reroute(job, {job.chunk.route, job.chunk.not_direct});
    return false;
  }
  if (!job.decoded) Meter::end_step(job);
  std::ranges::copy(fence->phases(), std::back_inserter(job.timing.phases));
  return true;
}

void Pipeline::pass_on(std::unique_ptr<Job> job) {
  if (job->decoded) {
    release(*job);
    job->fence = std::move(job->decoded);
    const std::lock_guard lock(mutex_);
    decoding_.jobs.push_back(std::move(job));
    return decoding_.queued.notify_one();
  }
  if (job->steps_begun == 2) return finish(std::move(job), true);
  const std::lock_guard lock(mutex_);
  backlog_.push(std::move(job));
  runnable_.notify_one();
}

void Pipeline::release(Job& job) {
  if (std::exchange(job.is_released, true)) return;
  job.window_pin.reset();
  job.window = {};
  const std::lock_guard lock(mutex_);
  backlog_.release(job);
  if (backlog_.has_runnable()) runnable_.notify_one();
}

void Pipeline::finish(std::unique_ptr<Job> job, bool delivered) {
  Meter::end_step(*job);
  job->decoded.reset();
  release(*job);
  --open_jobs_;
  try {
    if (delivered) meter_.record(*job, job->account());
  } catch (...) {
    job->ledger->fail(std::current_exception());
  }
  job->ledger->close(job->chunk);
}

}  // namespace headrace
