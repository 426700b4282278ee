#include "threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <system_error>
#include <vector>

#include "fail.hpp"
#include "system.hpp"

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

void in_parallel(const char* name, std::size_t count,
                 const std::function<void(std::size_t)>& each) {
  constexpr std::size_t most_threads = 8;
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < count; i = next++) each(i);
  };
  const std::size_t wanted =
      count < 2 ? 1 : std::min({count, most_threads, std::size_t{cpu_allowance().usable}});
  std::vector<std::thread> others;
  others.reserve(wanted);
  try {
    while (others.size() + 1 < wanted) others.push_back(start_thread(name, {}, work));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same work
  }
  work();
  for (std::thread& thread : others) thread.join();
}

}  // namespace headrace
