#include "unforked.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace headrace {
namespace {

struct Unforked {
  std::mutex mutex;
  std::set<int> descriptors;
};

Unforked& unforked();

// The numbers stay taken, since their owners may yet close them.
void blank_in_child() {
  if (!unforked().descriptors.empty()) {
    const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (const int fd : unforked().descriptors) ::dup3(nothing, fd, O_CLOEXEC);
    ::close(nothing);
    unforked().descriptors.clear();
  }
  unforked().mutex.unlock();
}

// Never destroyed, since a save may go on while the process exits.
Unforked& unforked() {
  static auto* const all = [] {
    pthread_atfork([] { unforked().mutex.lock(); }, [] { unforked().mutex.unlock(); },
                   blank_in_child);
    return new Unforked();
  }();
  return *all;
}

}  // namespace

void keep_from_children(int fd) {
  const std::lock_guard lock(unforked().mutex);
  unforked().descriptors.insert(fd);
}

void forget_unforked(int fd) {
  const std::lock_guard lock(unforked().mutex);
  unforked().descriptors.erase(fd);
}

}  // namespace headrace
