#include "engine/pipeline.hpp"

#include <algorithm>

#include "util/threads.hpp"

namespace headrace::engine {

Pipeline::WaitTimer::WaitTimer(Pipeline& pipeline, const TransferState& state)
    : pipeline_(pipeline), state_(state), since_(pipeline.timer_.begin_wait(state)) {}

Pipeline::WaitTimer::~WaitTimer() {
  if (since_) pipeline_.timer_.end_wait(state_, *since_);
}

Pipeline::Pipeline(std::unique_ptr<device::Device> device, Sizing sizing, ChunkTimer timer)
    : device_(std::move(device)),
      sizing_(std::move(sizing)),
      timer_(timer),
      scheduler_(sizing_, device_->traits().numa) {
  handle_->pipeline = this;
  if (timer_.traces()) device_->time_phases();
  try {
    telemetry::Counters::shared().watch_pool(this, [this] {
      const std::lock_guard lock(mutex_);
      return scheduler_.pool_use(device_->traits().id);
    });
    threads_.reserve(sizing_.threads + 1);
    threads_.push_back(start_thread("headrace-fence", sizing_.cpus, [this] { wait_for_fences(); }));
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
  telemetry::Counters::shared().forget_pool(this);
  {
    const std::scoped_lock lock(handle_->mutex, mutex_);
    handle_->pipeline = nullptr;
    stopping_ = true;
  }
  runnable_.notify_all();
  has_fence_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

unsigned Pipeline::spare_threads() const {
  return sizing_.threads -
         static_cast<unsigned>(std::min<std::size_t>(open_tasks_, sizing_.threads - 1));
}

ChunkTasks Pipeline::open(Plan plan, storage::Store& store, TransferState& state) {
  ChunkTasks tasks(plan.size());
  std::ranges::generate(tasks, [] { return std::make_unique<ChunkTask>(); });
  state.open(plan);
  open_tasks_ += tasks.size();
  for (std::size_t i = 0; i < plan.size(); ++i) {
    tasks[i]->chunk = std::move(plan[i]);
    tasks[i]->state = &state;
    tasks[i]->store = &store;
  }
  return tasks;
}

void Pipeline::submit(Plan plan, storage::Store& store, TransferState& state, bool caller_blocks) {
  const auto stream = state.config().stream;
  const bool must_wait = stream && !device_->is_idle(*stream);
  ChunkTasks tasks = open(std::move(plan), store, state);
  if (must_wait) return queue_after_stream(std::move(tasks), state);
  std::unique_lock lock(mutex_);
  for (auto& task : tasks) scheduler_.push(std::move(task));
  // The caller takes its chunk under the same lock, so whatever it leaves wakes a worker.
  auto own = caller_blocks ? scheduler_.pop_for(state) : nullptr;
  const bool needs_worker = scheduler_.has_runnable();
  lock.unlock();
  // A small transfer would be over before each worker had woken the next.
  const bool wants_many = tasks.size() > (state.config().is_small ? 2 : sizing_.threads);
  if (needs_worker) wants_many ? runnable_.notify_all() : runnable_.notify_one();
  if (!own) return;
  const WaitTimer waiting(*this, state);
  run(std::move(own), Runner::caller);
}

// Holds the tasks back until the caller's stream has ended its queued work. Waiting on the host
// leaves the device's own streams free for other transfers.
void Pipeline::queue_after_stream(ChunkTasks tasks, TransferState& state) {
  std::unique_lock lock(mutex_);
  const std::uint64_t hold = scheduler_.hold(std::move(tasks));
  lock.unlock();
  device_->after(*state.config().stream, [handle = handle_, hold] {
    const std::lock_guard keep_alive(handle->mutex);
    if (handle->pipeline == nullptr) return;
    const std::lock_guard scheduling(handle->pipeline->mutex_);
    handle->pipeline->scheduler_.resume(hold);
    handle->pipeline->runnable_.notify_one();
  });
}

bool Pipeline::run_one(TransferState& state) {
  if (state.is_idle()) return false;
  std::unique_lock lock(mutex_);
  auto task = scheduler_.pop_for(state);
  if (scheduler_.has_runnable()) runnable_.notify_one();
  lock.unlock();
  if (!task) return false;
  run(std::move(task), Runner::caller);
  return true;
}

void Pipeline::withdraw(TransferState& state) {
  std::unique_lock lock(mutex_);
  const ChunkTasks tasks = scheduler_.withdraw(state);
  runnable_.notify_one();
  lock.unlock();
  open_tasks_ -= tasks.size();
  for (const auto& task : tasks) state.close(task->chunk);
}

void Pipeline::work() {
  for (;;) {
    std::unique_ptr<ChunkTask> task;
    {
      std::unique_lock lock(mutex_);
      while (!stopping_ && !(task = scheduler_.pop())) runnable_.wait(lock);
      if (!task) return;
      // Each worker wakes the next, so only as many wake as have work.
      if (scheduler_.has_runnable()) runnable_.notify_one();
    }
    run(std::move(task), Runner::worker);
  }
}

void Pipeline::run(std::unique_ptr<ChunkTask> task, Runner runner) {
  try {
    if (!task->state->error()) advance(task, runner);
  } catch (...) {
    recover(*task, std::current_exception());
  }
  if (task) finish(std::move(task), false);
}

// Takes the task as far as this thread should, and then hands it on and leaves `task` null. If this
// throws, `task` is still set.
void Pipeline::advance(std::unique_ptr<ChunkTask>& task, Runner runner) {
  if (task->gives_way) return reroute(*task, {Route::cached, task->chunk.not_direct});
  task->prepare_slot(*device_, sizing_.slot_size);
  while (task) {
    ChunkTimer::end_step(*task);
    if (task->error) std::rethrow_exception(std::exchange(task->error, nullptr));
    task->check_route();
    if (task->steps_begun == 2) return finish(std::move(task), true);
    const bool is_first = task->steps_begun++ == 0;
    if (is_first == (task->direction() == Direction::read)) {
      take_storage_step(task, runner);
    } else {
      take_device_step(task);
    }
  }
}

void Pipeline::take_storage_step(std::unique_ptr<ChunkTask>& task, Runner runner) {
  timer_.begin_step(*task, Step::storage);
  if (task->is_uncached()) {
    const std::vector<storage::Access> accesses = task->accesses();
    if (runner == Runner::caller && task->chunk.route == Route::staged && accesses.size() == 1) {
      return task->store->require_local().page_cache()->bypass(accesses.front());
    }
    return start_accesses(std::move(task), accesses);
  }
  task->use_page_cache(*device_);
  ChunkTimer::end_step(*task);
  if (!sizing_.prefer_mapped || task->chunk.route == Route::mapped || task->steps_begun == 2)
    return;
  const std::lock_guard lock(mutex_);
  if (scheduler_.is_pinning()) scheduler_.push(std::move(task));
}

void Pipeline::start_accesses(std::unique_ptr<ChunkTask> task,
                              const std::vector<storage::Access>& accesses) {
  // The last completion takes over the task. This call counts as one more access, so that the
  // transfer cannot end, and free the store, while the call still uses it.
  task->open_accesses = accesses.size() + 1;
  ChunkTask* const moving = task.release();
  const auto done = [this, moving](std::exception_ptr error, std::optional<Route> taken) {
    const std::lock_guard lock(mutex_);
    if (!moving->end_access(std::move(error), taken)) return;
    ChunkTimer::end_step(*moving);
    scheduler_.push(std::unique_ptr<ChunkTask>(moving));
    runnable_.notify_one();
  };
  for (const storage::Access& access : accesses) {
    try {
      moving->start(*device_, access, done);
    } catch (...) {
      done(std::current_exception(), std::nullopt);
    }
  }
  done(nullptr, std::nullopt);
}

void Pipeline::take_device_step(std::unique_ptr<ChunkTask>& task) {
  timer_.begin_step(*task, Step::device);
  task->copy(*device_,
             task->state->config().is_small ? device::CopyMode::blocking : device::CopyMode::async);
  if (!task->fence) return;
  const std::lock_guard lock(mutex_);
  scheduler_.delivered(*task);
  fenced_.push_back(std::move(task));
  has_fence_.notify_one();
}

void Pipeline::reroute(const ChunkTask& task, RouteChoice choice) {
  PlanLimits limits{sizing_.slot_size, sizing_.window_size, task.store->traits().alignment};
  if (task.chunk.frames) limits.frames = task.chunk.frames->frames;
  if (task.chunk.gpu_decodes) limits.gpu_decoded_size = task.chunk.frames->plain().size;
  ChunkTasks tasks =
      open(make_plan(task.direction(), task.chunk.pieces, limits, [&](Extent) { return choice; }),
           *task.store, *task.state);
  const std::lock_guard lock(mutex_);
  for (auto& each : tasks) scheduler_.push(std::move(each));
  runnable_.notify_one();
}

// Retries a chunk whose route was refused by the next best route: direct, then staged, then the
// page cache, which always works; or from the node's cache back to the server. Any other error
// fails the transfer.
void Pipeline::recover(const ChunkTask& task, const std::exception_ptr& error) {
  try {
    try {
      std::rethrow_exception(error);
    } catch (const RouteUnavailable& refusal) {
      const Route last_resort = task.store->remote() != nullptr ? Route::remote : Route::cached;
      if (task.state->config().require || task.chunk.route == last_resort) throw;
      telemetry::Counters::shared().count_retry(refusal.reason().code);
      ReportBuilder& report_builder = task.state->report_builder();
      if (task.chunk.route == Route::direct) {
        return reroute(task, {Route::staged, report_builder.not_direct(refusal.reason())});
      }
      report_builder.fallback(refusal.reason());
      reroute(task, {last_resort, task.chunk.not_direct});
    }
  } catch (...) {
    task.state->fail(std::current_exception());
  }
}

void Pipeline::wait_for_fences() {
  for (;;) {
    std::unique_lock lock(mutex_);
    has_fence_.wait(lock, [&] { return stopping_ || !fenced_.empty(); });
    if (fenced_.empty()) return;
    auto task = std::move(fenced_.front());
    fenced_.pop_front();
    lock.unlock();
    try {
      const auto fence = std::exchange(task->fence, nullptr);
      fence->wait();
      ChunkTimer::end_step(*task);
      std::ranges::copy(fence->phases(), std::back_inserter(task->timing.phases));
    } catch (...) {
      task->state->fail(std::current_exception());
      finish(std::move(task), false);
      continue;
    }
    after_fence(std::move(task));
  }
}

void Pipeline::after_fence(std::unique_ptr<ChunkTask> task) {
  if (task->steps_begun == 2) return finish(std::move(task), true);
  const std::lock_guard lock(mutex_);
  scheduler_.push(std::move(task));
  runnable_.notify_one();
}

void Pipeline::finish(std::unique_ptr<ChunkTask> task, bool delivered) {
  ChunkTimer::end_step(*task);
  task->window_pin.reset();
  task->window = {};
  {
    const std::lock_guard lock(mutex_);
    scheduler_.release(*task);
    if (scheduler_.has_runnable()) runnable_.notify_one();
  }
  --open_tasks_;
  try {
    if (delivered) timer_.record(*task, task->account());
  } catch (...) {
    task->state->fail(std::current_exception());
  }
  task->state->close(task->chunk);
}

}  // namespace headrace::engine
