#include "dataset/prefetcher.hpp"

#include <algorithm>

#include "util/error.hpp"
#include "util/threads.hpp"

namespace headrace::dataset {
namespace {

// Waking a thread costs the consumer more than a batch does, so this many fences may accumulate.
constexpr std::size_t max_fences = 256;
// More reads or blocks than this in flight would only take memory to plan, and wait in a queue.
constexpr std::size_t max_reads = 64;
constexpr std::uint64_t max_blocks = 32768;

}  // namespace

Prefetcher::Prefetcher(const Task& task, std::unique_ptr<device::Fence> start_fence)
    : task_(task),
      read_end_(task.order.window_end(task.end)),
      reader_(task.catalog, task.order, task.ring, task.first),
      read_ahead_(std::max(task.order.windows().window, task.batch), task.ring.capacity,
                  task.catalog.record_bytes()),
      freed_(task.first),
      consumed_(task.first),
      filled_(task.order.window_begin(task.first)),
      issued_(filled_) {
  const std::span<const int> cpus = task.pipeline.sizing().cpus;
  try {
    completer_ = start_thread("headrace-reap", cpus, [this] { complete_all(); });
    issuer_ = start_thread("headrace-issue", cpus,
                           [this, start_fence = std::shared_ptr(std::move(start_fence))] {
                             issue_all(start_fence.get());
                           });
  } catch (...) {
    stop();
    throw;
  }
}

std::uint64_t Prefetcher::needed() const {
  return task_.order.window_end(std::min(task_.end, consumed_ + task_.batch));
}

// The number of records in the next read, if the ring were free up to position `freed`.
std::uint64_t Prefetcher::next_read(std::uint64_t freed) const {
  const std::uint64_t limit = std::min({read_end_, needed() + read_ahead_.depth(),
                                        task_.order.window_begin(freed) + task_.ring.capacity});
  if (error_ || is_paused_ || limit <= issued_ || !reader_.can_open_more_files(files_held_))
    return 0;
  const OrderConfig& order = task_.order.config();
  if (in_flight_.size() >= max_reads ||
      (order.shuffle != Shuffle::none && (issued_ - filled_) / order.block >= max_blocks))
    return 0;
  if (limit - issued_ >= read_ahead_.read()) return read_ahead_.read();
  return issued_ < needed() || limit == read_end_ ? limit - issued_ : 0;
}

bool Prefetcher::has_work() const {
  return stop_.is_cancelled() || delivered_.size() > max_fences || next_read(consumed_) > 0;
}

void Prefetcher::issue_all(device::Fence* start_fence) {
  const CancelScope scope(stop_.token());
  try {
    if (start_fence != nullptr) start_fence->wait();
    for (Lock lock(mutex_);;) {
      to_issue_.wait(lock, [&] { return has_work(); });
      if (stop_.is_cancelled()) return;
      next_read(freed_) > 0 ? issue(lock) : free_delivered(lock);
    }
  } catch (...) {
    const Lock lock(mutex_);
    fail_from(issued_);
  }
}

void Prefetcher::issue(Lock& lock) {
  const std::uint64_t begin = issued_;
  const std::uint64_t end = begin + next_read(freed_);
  InFlightRead in_flight{nullptr, begin >= needed(), consumed_};
  if (reading_++ == 0) reading_since_ = Clock::now();
  lock.unlock();
  in_flight.read =
      reader_.start(begin, end, task_.pipeline, task_.report_builder, task_.transfer_config);
  lock.lock();
  issued_ = in_flight.read->end;
  files_held_ += in_flight.read->files.size();
  lasts_.insert(lasts_.end(), in_flight.read->lasts.begin(), in_flight.read->lasts.end());
  in_flight_.push_back(std::move(in_flight));
  to_complete_.notify_one();
}

void Prefetcher::free_delivered(Lock& lock) {
  for (std::size_t count = delivered_.size() > max_fences ? max_fences / 2 : 1; count > 0;
       --count) {
    const DeliveredBatch oldest = std::move(delivered_.front());
    delivered_.pop_front();
    lock.unlock();
    if (oldest.fence) oldest.fence->wait();
    lock.lock();
    freed_ = oldest.position;
  }
}

void Prefetcher::complete_all() {
  const CancelScope scope(stop_.token());
  try {
    for (Lock lock(mutex_);;) {
      to_complete_.wait(lock, [&] { return stop_.is_cancelled() || !in_flight_.empty(); });
      if (stop_.is_cancelled()) return;
      complete(lock);
    }
  } catch (...) {
    const Lock lock(mutex_);
    fail_from(filled_);
  }
}

void Prefetcher::complete(Lock& lock) {
  const InFlightRead oldest = in_flight_.front();
  lock.unlock();
  oldest.read->transfer->wait();
  lock.lock();
  in_flight_.pop_front();
  filled_ = oldest.read->end;
  files_held_ -= oldest.read->files.size();
  if (--reading_ == 0) read_time_ += Clock::now() - reading_since_;
  read_ahead_.observe(
      {oldest.was_early, oldest.read->begin < needed(), consumed_ - oldest.consumed_before});
  filled_more_.notify_all();
  if (has_work()) to_issue_.notify_one();
}

// Records the current exception. Positions before `position` are still delivered.
void Prefetcher::fail_from(std::uint64_t position) {
  if (!error_ || position < error_position_) {
    error_ = std::current_exception();
    error_position_ = position;
  }
  filled_more_.notify_all();
}

std::uint64_t Prefetcher::ready() const {
  const Lock lock(mutex_);
  return task_.order.window_begin(filled_);
}

void Prefetcher::wait_for(std::uint64_t position) {
  Lock lock(mutex_);
  const auto is_filled = [&] { return filled_ >= task_.order.window_end(position); };
  const auto is_unreachable = [&] {
    return stop_.is_cancelled() || (error_ && filled_ >= error_position_);
  };
  wait_cancellably(filled_more_, lock, [&] { return is_filled() || is_unreachable(); });
  if (stop_.is_cancelled())
    throw Error(ErrorKind::storage, "the pass over the dataset was stopped", ErrorCause::cancelled);
  if (!is_filled()) std::rethrow_exception(error_);
}

std::vector<std::uint64_t> Prefetcher::lasts(std::uint64_t end) const {
  const Lock lock(mutex_);
  std::vector<std::uint64_t> found;
  for (std::uint64_t position = consumed_; position < end && !lasts_.empty(); ++position)
    found.push_back(*std::ranges::lower_bound(lasts_, task_.order.windows().source_of(position)));
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

void Prefetcher::consumed(std::uint64_t position, std::unique_ptr<device::Fence> fence) {
  const Lock lock(mutex_);
  delivered_.push_back({position, std::move(fence)});
  consumed_ = position;
  is_paused_ = false;
  lasts_.erase(lasts_.begin(),
               std::ranges::lower_bound(lasts_, task_.order.window_begin(position)));
  if (has_work()) to_issue_.notify_one();
}

void Prefetcher::pause() {
  const Lock lock(mutex_);
  is_paused_ = true;
}

Prefetcher::Progress Prefetcher::progress() const {
  const Lock lock(mutex_);
  const auto running = reading_ > 0 ? Clock::now() - reading_since_ : Clock::duration();
  return {consumed_, in_seconds(read_time_ + running), read_ahead_};
}

void Prefetcher::stop() {
  Lock lock(mutex_);
  stop_.cancel();
  const std::deque<InFlightRead> in_flight = in_flight_;
  lock.unlock();
  for (auto* changed : {&to_issue_, &to_complete_, &filled_more_}) changed->notify_all();
  for (std::size_t i = in_flight.size(); i-- > 0;) in_flight[i].read->transfer->cancel();
  for (std::thread* thread : {&issuer_, &completer_}) {
    if (thread->joinable()) thread->join();
  }
  lock.lock();
  const std::deque<InFlightRead> unfinished = std::exchange(in_flight_, {});
  const std::deque<DeliveredBatch> delivered = std::exchange(delivered_, {});
  if (std::exchange(reading_, 0) > 0) read_time_ += Clock::now() - reading_since_;
  lock.unlock();
  for (const DeliveredBatch& each : delivered) {
    try {
      if (each.fence) each.fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the consumer's own work fails too
    }
  }
}

}  // namespace headrace::dataset
