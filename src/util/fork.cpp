#include "util/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <thread>

namespace headrace::inline util {
namespace {

constinit std::atomic<pid_t> own_id = 0;  // 0 until it is asked for
constexpr int forking = -1;
constinit std::atomic<int> fork_delays = 0;  // their number, or `forking`
thread_local bool holds_fork_delay = false;
constinit std::mutex parent_only_mutex;

std::set<int>& parent_only() {
  return made_once([] { return std::set<int>(); });
}

// The wait is bounded, because a library may itself call pthread_atfork, which waits for the fork.
bool take_fork_delay() {
  for (int tries = 0; tries < 2000; ++tries) {
    if (int none = 0; fork_delays.compare_exchange_strong(none, forking)) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

void before_fork() {
  holds_fork_delay = take_fork_delay();
  parent_only_mutex.lock();
}

void after_fork_in_parent() {
  parent_only_mutex.unlock();
  if (holds_fork_delay) fork_delays = 0;
}

void after_fork_in_child() {
  own_id = 0;
  fork_delays = 0;
  // The descriptors are replaced and not closed, since their owners may still close them.
  if (!parent_only().empty()) {
    const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (const int fd : parent_only()) ::dup3(nothing, fd, O_CLOEXEC);
    ::close(nothing);
    parent_only().clear();
  }
  parent_only_mutex.unlock();
}

// Handlers that were registered at their first use would miss a fork that had already begun.
[[maybe_unused]] const int registered =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

pid_t process_id() {
  if (own_id == 0) own_id = ::getpid();
  return own_id;
}

ProcessLock::ProcessLock(std::atomic<pid_t>& holder) : holder_(holder) {
  while (holder.exchange(process_id()) == process_id())
    std::this_thread::sleep_for(std::chrono::microseconds(50));
}

ForkDelay::ForkDelay() {
  for (;;) {
    if (int count = fork_delays; count == forking) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else if (fork_delays.compare_exchange_weak(count, count + 1)) {
      return;
    }
  }
}

ForkDelay::~ForkDelay() { --fork_delays; }

void keep_from_children(int fd) {
  const std::lock_guard lock(parent_only_mutex);
  parent_only().insert(fd);
}

void stop_keeping_from_children(int fd) {
  const std::lock_guard lock(parent_only_mutex);
  parent_only().erase(fd);
}

}  // namespace headrace::inline util
