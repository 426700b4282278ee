// Fork safety: state and descriptors that a forked child must not use.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>

namespace headrace::inline util {

/// getpid without the system call, which a small transfer would otherwise make a dozen times.
inline pid_t process_id() {
  static pid_t id = [] {
    pthread_atfork(nullptr, nullptr, [] { id = getpid(); });
    return getpid();
  }();
  return id;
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

/// While the lock is held, a fork on another thread waits, for up to two seconds. Hold it to start
/// a library, which a child would otherwise find half started, and wait for forever.
[[nodiscard]] std::unique_lock<std::mutex> delay_forks();

/// Makes a forked child have /dev/null under this descriptor, until `stop_keeping_from_children`.
/// Otherwise a data loader's worker would hold a killed saver's lock, and the disk space of a
/// removed checkpoint, for as long as it lived.
void keep_from_children(int fd);
void stop_keeping_from_children(int fd);

}  // namespace headrace::inline util
