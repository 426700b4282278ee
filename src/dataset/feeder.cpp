#include "feeder.hpp"

#include <algorithm>

#include "threads.hpp"

namespace headrace {
namespace {

// Waking a thread costs the consumer more than its batch does, so fences are left to pile up.
constexpr std::size_t most_fences = 256;

Error stopped() { return {ErrorKind::storage, "the pass over the dataset was stopped", ECANCELED}; }

}  // namespace

Feeder::Feeder(const Task& task, std::unique_ptr<Fence> gate)
    : task_(task),
      read_end_(task.order.window_end(task.end)),
      reader_(task.catalog, task.order, task.ring, task.first),
      lookahead_(std::max(task.order.windows().window, task.batch), task.ring.capacity,
                 task.catalog.record_bytes()),
      freed_(task.first),
      consumed_(task.first),
      filled_(task.order.window_begin(task.first)),
      issued_(filled_) {
  const std::span<const int> cpus = task.pipeline.sizing().cpus;
  try {
    lander_ = start_thread("headrace-land", cpus, [this] { land_all(); });
    issuer_ = start_thread("headrace-feed", cpus, [this, gate = std::shared_ptr(std::move(gate))] {
      issue_all(gate.get());
    });
  } catch (...) {
    stop();
    throw;
  }
}

std::uint64_t Feeder::needed() const {
  return task_.order.window_end(std::min(task_.end, consumed_ + task_.batch));
}

// How many records the next read would have, if the ring were free up to that position.
std::uint64_t Feeder::next_read(std::uint64_t freed) const {
  const std::uint64_t limit = std::min({read_end_, needed() + lookahead_.depth(),
                                        task_.order.window_begin(freed) + task_.ring.capacity});
  if (error_ || limit <= issued_ || !reader_.has_files_to_spare(files_held_)) return 0;
  if (limit - issued_ >= lookahead_.read()) return lookahead_.read();
  return issued_ < needed() || limit == read_end_ ? limit - issued_ : 0;
}

bool Feeder::has_work() const {
  return stopping_ || taken_.size() > most_fences || next_read(consumed_) > 0;
}

void Feeder::issue_all(Fence* gate) {
  const PollScope scope([this] {
    const Lock lock(mutex_);
    if (stopping_) throw stopped();
  });
  try {
    if (gate != nullptr) gate->wait();
    for (Lock lock(mutex_);;) {
      to_issue_.wait(lock, [&] { return has_work(); });
      if (stopping_) return;
      next_read(freed_) > 0 ? issue(lock) : free_taken(lock);
    }
  } catch (...) {
    const Lock lock(mutex_);
    fail_from(issued_);
  }
}

void Feeder::issue(Lock& lock) {
  const std::uint64_t begin = issued_;
  const std::uint64_t end = begin + next_read(freed_);
  Flying flying{nullptr, begin >= needed(), consumed_};
  if (reading_++ == 0) reading_since_ = Clock::now();
  lock.unlock();
  flying.read = reader_.start(begin, end, task_.pipeline, task_.tally, task_.terms);
  lock.lock();
  issued_ = flying.read->end;
  files_held_ += flying.read->files.size();
  lasts_.insert(lasts_.end(), flying.read->lasts.begin(), flying.read->lasts.end());
  flying_.push_back(std::move(flying));
  to_land_.notify_one();
}

void Feeder::free_taken(Lock& lock) {
  for (std::size_t count = taken_.size() > most_fences ? most_fences / 2 : 1; count > 0; --count) {
    const Taken oldest = std::move(taken_.front());
    taken_.pop_front();
    lock.unlock();
    if (oldest.fence) oldest.fence->wait();
    lock.lock();
    freed_ = oldest.position;
  }
}

void Feeder::land_all() {
  try {
    for (Lock lock(mutex_);;) {
      to_land_.wait(lock, [&] { return stopping_ || !flying_.empty(); });
      if (stopping_) return;
      land(lock);
    }
  } catch (...) {
    const Lock lock(mutex_);
    fail_from(filled_);
  }
}

void Feeder::land(Lock& lock) {
  const Flying oldest = flying_.front();
  lock.unlock();
  oldest.read->wait();
  lock.lock();
  flying_.pop_front();
  filled_ = oldest.read->end;
  files_held_ -= oldest.read->files.size();
  if (--reading_ == 0) read_time_ += Clock::now() - reading_since_;
  lookahead_.observe(
      {oldest.was_early, oldest.read->begin < needed(), consumed_ - oldest.consumed_before});
  filled_more_.notify_all();
  if (has_work()) to_issue_.notify_one();
}

// The positions before it are still delivered.
void Feeder::fail_from(std::uint64_t position) {
  if (!error_ || position < error_position_) {
    error_ = std::current_exception();
    error_position_ = position;
  }
  filled_more_.notify_all();
}

std::uint64_t Feeder::ready() const {
  const Lock lock(mutex_);
  return task_.order.window_begin(filled_);
}

void Feeder::wait_for(std::uint64_t position, const Poll& poll) {
  Lock lock(mutex_);
  const auto is_filled = [&] { return filled_ >= task_.order.window_end(position); };
  const auto is_lost = [&] { return stopping_ || (error_ && filled_ >= error_position_); };
  while (!filled_more_.wait_for(lock, poll_interval, [&] { return is_filled() || is_lost(); })) {
    lock.unlock();
    if (poll) poll();
    lock.lock();
  }
  if (stopping_) throw stopped();
  if (!is_filled()) std::rethrow_exception(error_);
}

std::vector<std::uint64_t> Feeder::lasts(std::uint64_t end) const {
  const Lock lock(mutex_);
  const auto last = std::ranges::lower_bound(lasts_, task_.order.window_end(end) - 1);
  return {lasts_.begin(), last == lasts_.end() ? last : last + 1};
}

void Feeder::consumed(std::uint64_t position, std::unique_ptr<Fence> fence) {
  const Lock lock(mutex_);
  taken_.push_back({position, std::move(fence)});
  consumed_ = position;
  lasts_.erase(lasts_.begin(),
               std::ranges::lower_bound(lasts_, task_.order.window_begin(position)));
  if (has_work()) to_issue_.notify_one();
}

Feeder::Progress Feeder::progress() const {
  const Lock lock(mutex_);
  const auto running = reading_ > 0 ? Clock::now() - reading_since_ : Clock::duration();
  return {consumed_, in_seconds(read_time_ + running), lookahead_};
}

void Feeder::stop() {
  Lock lock(mutex_);
  stopping_ = true;
  const std::deque<Flying> flying = flying_;
  lock.unlock();
  for (auto* changed : {&to_issue_, &to_land_, &filled_more_}) changed->notify_all();
  for (std::size_t i = flying.size(); i-- > 0;) flying[i].read->transfer->cancel();
  for (std::thread* thread : {&issuer_, &lander_}) {
    if (thread->joinable()) thread->join();
  }
  lock.lock();
  const std::deque<Flying> unlanded = std::exchange(flying_, {});
  const std::deque<Taken> taken = std::exchange(taken_, {});
  if (std::exchange(reading_, 0) > 0) read_time_ += Clock::now() - reading_since_;
  lock.unlock();
  for (const Taken& each : taken) {
    try {
      if (each.fence) each.fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the consumer's own work fails too
    }
  }
}

}  // namespace headrace
