#include "waiting.hpp"

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "blocking_pool.hpp"
#include "clock.hpp"
#include "headrace/error.hpp"

namespace headrace {
namespace {

thread_local const PollScope* innermost = nullptr;

// Counts down the parts of some work, and keeps its first failure.
class Countdown {
 public:
  void add() {
    const std::lock_guard lock(mutex_);
    ++open_;
  }

  // It keeps no share of the error, which the waiter may free.
  void end(std::exception_ptr error) {
    const std::lock_guard lock(mutex_);
    if (error && !is_abandoned_.exchange(true)) std::swap(error_, error);
    error = nullptr;
    if (--open_ == 0) ended_.notify_all();
  }

  bool is_abandoned() const { return is_abandoned_; }

  void wait() {
    std::unique_lock lock(mutex_);
    while (!ended_.wait_for(lock, poll_interval, [&] { return open_ == 0; })) {
      lock.unlock();
      try {
        PollScope::poll();
      } catch (...) {
        is_abandoned_ = true;
        lock.lock();
        ended_.wait(lock, [&] { return open_ == 0; });
        throw;
      }
      lock.lock();
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::size_t open_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> is_abandoned_ = false;
};

}  // namespace

PollScope::PollScope(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost, this)) {}

PollScope::~PollScope() { innermost = outer_; }

void PollScope::poll() {
  if (innermost != nullptr && innermost->poll_) innermost->poll_();
}

void await(const std::function<void(IsAbandoned, Ending)>& start) {
  Countdown work;
  work.add();
  start([&] { return work.is_abandoned(); },
        [&](std::exception_ptr error) { work.end(std::move(error)); });
  work.wait();
}

void side_by_side(std::size_t count, const std::function<void(std::size_t)>& each) {
  constexpr unsigned most_threads = 16;
  if (count == 1) return each(0);
  Countdown work;
  const Poll stop = [&] {
    if (work.is_abandoned()) throw Error(ErrorKind::storage, "it was cancelled", ECANCELED);
  };
  BlockingPool pool("headrace-wait", most_threads);
  for (std::size_t i = 0; i < count; ++i) {
    work.add();
    pool.submit([&, i] {
      std::exception_ptr error;
      try {
        const PollScope scope(stop);
        stop();
        each(i);
      } catch (...) {
        error = std::current_exception();
      }
      work.end(std::move(error));
    });
  }
  work.wait();
}

Poll brief_patience() {
  return [end = Clock::now() + std::chrono::seconds(5)] {
    if (Clock::now() > end) throw Error(ErrorKind::storage, "the server is too slow", ETIMEDOUT);
  };
}

}  // namespace headrace
