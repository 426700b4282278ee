#include "util/cancel.hpp"

#include <cerrno>
#include <utility>

#include "util/clock.hpp"
#include "util/error.hpp"
#include "util/threads.hpp"

namespace headrace::inline util {
namespace {

// The check of this thread's innermost CancelScope. Null if there is none.
thread_local const std::function<void()>* current_check = nullptr;

// Counts the tasks that are running for one waiter. The first failure cancels the others.
class TaskGroup {
 public:
  CancelToken token() const { return cancel_.token(); }

  void begin_task() {
    const std::lock_guard lock(mutex_);
    ++running_;
  }

  // The calling thread drops its reference to the error before the waiter can wake and free it.
  void end_task(std::exception_ptr error) {
    const std::lock_guard lock(mutex_);
    if (error && !cancel_.is_cancelled()) {
      cancel_.cancel();
      std::swap(error_, error);
    }
    error = nullptr;
    if (--running_ == 0) ended_.notify_all();
  }

  // No task is running when this returns or throws.
  void wait() {
    const auto have_ended = [&] { return running_ == 0; };
    std::unique_lock lock(mutex_);
    try {
      wait_cancellably(ended_, lock, have_ended);
    } catch (...) {
      lock.lock();
      cancel_.cancel();
      ended_.wait(lock, have_ended);
      throw;
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::size_t running_ = 0;
  std::exception_ptr error_;
  CancelSource cancel_;
};

}  // namespace

CancelScope::CancelScope(std::function<void()> check)
    : check_(std::move(check)), outer_(current_check) {
  if (check_) current_check = &check_;
}

CancelScope::CancelScope(CancelToken token)
    : CancelScope([token] {
        if (token.is_cancelled()) throw cancelled_error();
      }) {}

CancelScope::~CancelScope() { current_check = outer_; }

CancelScope CancelScope::uninterruptible() {
  return CancelScope([] {});
}

CancelScope CancelScope::for_cleanup() {
  return CancelScope([end = Clock::now() + std::chrono::seconds(5)] {
    if (Clock::now() > end) throw Error(ErrorKind::storage, "the server is too slow", ETIMEDOUT);
  });
}

void check_cancelled() {
  const std::function<void()>* const check = current_check;
  if (check == nullptr) return;
  const auto no_recursion = CancelScope::uninterruptible();
  (*check)();
}

Error cancelled_error(std::string_view subject) {
  return {ErrorKind::storage, fmt::format("{} was cancelled", subject), ErrorCause::cancelled};
}

void await(const std::function<void(CancelToken, DoneCallback)>& start) {
  TaskGroup group;
  group.begin_task();
  start(group.token(), [&](std::exception_ptr error) { group.end_task(std::move(error)); });
  group.wait();
}

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& each) {
  constexpr unsigned max_threads = 16;
  if (count == 1) return each(0);
  TaskGroup group;
  BlockingPool pool("headrace-wait", max_threads);
  for (std::size_t i = 0; i < count; ++i) {
    group.begin_task();
    pool.submit([&, i] {
      std::exception_ptr error;
      try {
        const CancelScope scope(group.token());
        check_cancelled();
        each(i);
      } catch (...) {
        error = std::current_exception();
      }
      group.end_task(std::move(error));
    });
  }
  group.wait();
}

}  // namespace headrace::inline util
