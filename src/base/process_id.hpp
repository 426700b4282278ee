#pragma once

#include <pthread.h>
#include <unistd.h>

namespace headrace {

/// getpid without its system call, of which a small transfer would make a dozen.
inline pid_t process_id() {
  static pid_t id = [] {
    pthread_atfork(nullptr, nullptr, [] { id = getpid(); });
    return getpid();
  }();
  return id;
}

}  // namespace headrace
