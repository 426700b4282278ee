#include "threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <vector>

#include "fail.hpp"

namespace headrace {
namespace {

// A new thread inherits its creator's mask, so it is never without one.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

void keep_to(std::thread& thread, std::span<const int> cpus) {
  std::vector<cpu_set_t> mask(static_cast<std::size_t>(std::ranges::max(cpus)) / CPU_SETSIZE + 1);
  const std::size_t size = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, size, mask.data());
  pthread_setaffinity_np(thread.native_handle(), size, mask.data());
}

}  // namespace

std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body) {
  try {
    const SignalsBlocked blocked;
    std::thread thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
    if (!cpus.empty()) keep_to(thread, cpus);
    return thread;
  } catch (const std::system_error& error) {
    fail(ErrorKind::out_of_memory, "cannot start a thread: {}; lower the option 'threads'",
         error.what());
  }
}

}  // namespace headrace
