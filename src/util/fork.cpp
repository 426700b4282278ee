#include "util/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace headrace::inline util {
namespace {

struct ParentOnlyDescriptors {
  std::mutex mutex;
  std::set<int> descriptors;
};

ParentOnlyDescriptors& parent_only();

// The descriptors are replaced and not closed, since their owners may still close them.
void blank_in_child() {
  if (!parent_only().descriptors.empty()) {
    const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (const int fd : parent_only().descriptors) ::dup3(nothing, fd, O_CLOEXEC);
    ::close(nothing);
    parent_only().descriptors.clear();
  }
  parent_only().mutex.unlock();
}

// Never destroyed, since a save may go on while the process exits.
ParentOnlyDescriptors& parent_only() {
  static auto* const all = [] {
    pthread_atfork([] { parent_only().mutex.lock(); }, [] { parent_only().mutex.unlock(); },
                   blank_in_child);
    return new ParentOnlyDescriptors();
  }();
  return *all;
}

std::mutex fork_delay;
thread_local bool holds_fork_delay = false;

// The wait is bounded, because a library may itself call pthread_atfork, which waits for the fork.
void take_fork_delay() {
  for (int tries = 0; !fork_delay.try_lock(); ++tries) {
    if (tries == 2000) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  holds_fork_delay = true;
}

void release_fork_delay() {
  if (std::exchange(holds_fork_delay, false)) fork_delay.unlock();
}

}  // namespace

std::unique_lock<std::mutex> delay_forks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(take_fork_delay, release_fork_delay, release_fork_delay);
  return std::unique_lock(fork_delay);
}

void keep_from_children(int fd) {
  const std::lock_guard lock(parent_only().mutex);
  parent_only().descriptors.insert(fd);
}

void stop_keeping_from_children(int fd) {
  const std::lock_guard lock(parent_only().mutex);
  parent_only().descriptors.erase(fd);
}

}  // namespace headrace::inline util
