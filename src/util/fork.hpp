// Fork safety: state and descriptors that a forked child must not use.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>

namespace headrace::inline util {

/// getpid without the system call, which a small transfer would otherwise make a dozen times.
pid_t process_id();

/// Holds a lock that a forked child finds free. `holder` begins as 0.
class ProcessLock {
 public:
  explicit ProcessLock(std::atomic<pid_t>& holder);
  ProcessLock(const ProcessLock&) = delete;
  ProcessLock& operator=(const ProcessLock&) = delete;
  ~ProcessLock() { holder_ = 0; }

 private:
  std::atomic<pid_t>& holder_;
};

/// The result of this lambda's first call. Use it in place of a function's static variable, for
/// which a child waits forever if it was forked while another thread made the value. The value is
/// never destroyed, since a job may still run while the process exits.
template <class Make>
auto& made_once(Make make) {
  using Value = decltype(make());
  static constinit std::atomic<Value*> made = nullptr;
  static constinit std::atomic<pid_t> maker = 0;
  if (made == nullptr) [[unlikely]] {
    const ProcessLock lock(maker);
    if (made == nullptr) made = new Value(make());
  }
  return *made.load();
}

/// A T that a forked child does not inherit. The parent's holds threads and locks that do not
/// exist in the child, so the child abandons it and makes its own.
template <class T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    Owned* owned = owned_.load();
    if (owned->process == process_id()) delete owned;
  }

  T& get() {
    Owned* owned = owned_.load();
    if (owned->process == process_id()) return owned->value;
    auto fresh = std::make_unique<Owned>();
    if (owned_.compare_exchange_strong(owned, fresh.get())) owned = fresh.release();
    return owned->value;
  }

 private:
  struct Owned {
    pid_t process = process_id();
    T value;
  };
  std::atomic<Owned*> owned_{new Owned};
};

/// This process's one T. It is never destroyed.
template <class T>
T& one_per_process() {
  return made_once([] { return PerProcess<T>(); }).get();
}

/// While this exists, a fork on another thread waits, for up to two seconds. Hold one to call a
/// library whose locks a child would otherwise find taken. Several may exist at once.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();
};

/// Makes a forked child have /dev/null under this descriptor, until `stop_keeping_from_children`.
/// Otherwise a data loader's worker would hold a killed saver's lock, and the disk space of a
/// removed checkpoint, for as long as it lived.
void keep_from_children(int fd);
void stop_keeping_from_children(int fd);

}  // namespace headrace::inline util
