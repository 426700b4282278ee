#include "util/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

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

}  // namespace

void keep_from_children(int fd) {
  const std::lock_guard lock(parent_only().mutex);
  parent_only().descriptors.insert(fd);
}

void stop_keeping_from_children(int fd) {
  const std::lock_guard lock(parent_only().mutex);
  parent_only().descriptors.erase(fd);
}

}  // namespace headrace::inline util
