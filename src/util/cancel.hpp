// Cancellation: the one way in which a caller ends a job early.
//
// A public entry point that takes a callback opens a CancelScope with a *check*: a callback that
// throws to cancel, such as a user's progress callback or a test for Ctrl-C. Every wait and every
// long loop on that thread calls `check_cancelled`. Work on other threads does not see the scope.
// It gets a CancelToken from whoever waits for it, and that waiter lets the work drain before the
// exception leaves.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <string_view>

#include "headrace/error.hpp"

namespace headrace::inline util {

/// How often a thread that waits calls `check_cancelled`.
inline constexpr std::chrono::milliseconds cancel_check_interval{50};

/// Lets work on any thread see whether it has been cancelled. A default token never is.
/// It is a plain pointer: its CancelSource must live for as long as the token is asked.
class CancelToken {
 public:
  CancelToken() = default;

  bool is_cancelled() const { return flag_ != nullptr && *flag_; }

 private:
  friend class CancelSource;
  explicit CancelToken(const std::atomic<bool>* flag) : flag_(flag) {}

  const std::atomic<bool>* flag_ = nullptr;
};

/// The flag behind CancelTokens. Thread-safe.
class CancelSource {
 public:
  void cancel() { flag_ = true; }
  bool is_cancelled() const { return flag_; }
  CancelToken token() const { return CancelToken(&flag_); }

 private:
  std::atomic<bool> flag_ = false;
};

/// Sets this thread's check until the scope ends. Only the innermost check runs.
/// A scope must be a local variable, or a member of one, so that scopes end in reverse order.
class CancelScope {
 public:
  /// An empty `check` leaves the enclosing scope's in force.
  explicit CancelScope(std::function<void()> check);
  /// For a background thread: the check throws `cancelled_error()` once the token is cancelled.
  explicit CancelScope(CancelToken token);
  CancelScope(const CancelScope&) = delete;
  CancelScope& operator=(const CancelScope&) = delete;
  ~CancelScope();

  /// Makes waits run to their end, as those must that drain work after a failure.
  static CancelScope uninterruptible();
  /// For cleaning up after a failure, when the server may be what has failed. It ignores the
  /// enclosing check, and throws an Error once a few seconds have passed.
  static CancelScope for_cleanup();

 private:
  const std::function<void()> check_;
  const std::function<void()>* const outer_;
};

/// Runs this thread's check, if it has one. Hold no lock: a check can run any code of the user's.
/// The thread has no check meanwhile, so a callback that calls Headrace is not called again.
void check_cancelled();

/// `check_cancelled` for a loop over many small items, of which this is number `step`.
inline void check_cancelled_sometimes(std::size_t step) {
  constexpr std::size_t steps = 32768;
  if (step % steps == steps - 1) check_cancelled();
}

/// Waits on a condition variable until `is_ready()`, and calls `check_cancelled` at intervals with
/// the lock released. If that throws, the lock stays released.
template <class Predicate>
void wait_cancellably(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                      Predicate is_ready) {
  while (!changed.wait_for(lock, cancel_check_interval, is_ready)) {
    lock.unlock();
    check_cancelled();
    lock.lock();
  }
}

/// The error "`subject` was cancelled", with ErrorCause::cancelled.
Error cancelled_error(std::string_view subject = "it");

/// Ends asynchronous work. It is called once, from any thread, with the failure or with null.
using DoneCallback = std::function<void(std::exception_ptr)>;

/// Starts asynchronous work, waits for its end, and throws its failure. `start` either throws or
/// arranges for the callback to be called. If this thread's check throws, the token is cancelled,
/// and the work has ended before the exception leaves.
void await(const std::function<void(CancelToken, DoneCallback)>& start);

/// Calls `each` with every number below `count`, on up to 16 threads, for work that mostly waits.
/// The first failure cancels the other calls, and is thrown when all have ended.
void parallel_for(std::size_t count, const std::function<void(std::size_t)>& each);

}  // namespace headrace::inline util
