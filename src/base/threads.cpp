#include "threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <mutex>
#include <set>
#include <system_error>
#include <vector>

#include "clock.hpp"
#include "fail.hpp"
#include "per_process.hpp"
#include "system.hpp"
#include "text.hpp"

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

struct OwnThreads {
  static OwnThreads& get() {
    static auto& own = *new PerProcess<OwnThreads>;
    return own.get();
  }

  std::mutex mutex;
  std::set<pid_t> running;
  CpuTime ended;
};

void add_time_of(pid_t thread, CpuTime& time) {
  const std::string line =
      read_small_file(fmt::format("/proc/self/task/{}/stat", thread)).value_or("");
  // They are the 12th and 13th fields after the name, in ticks.
  const auto fields = split(std::string_view(line).substr(line.rfind(')') + 1), ' ');
  if (fields.size() < 14) return;
  const auto tick = static_cast<double>(sysconf(_SC_CLK_TCK));
  time.user += parse_number<double>(fields[12]).value_or(0) / tick;
  time.system += parse_number<double>(fields[13]).value_or(0) / tick;
}

void run_counted(const std::function<void()>& body) {
  OwnThreads& own = OwnThreads::get();
  std::unique_lock lock(own.mutex);
  own.running.insert(gettid());
  lock.unlock();
  body();
  lock.lock();
  own.running.erase(gettid());
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  own.ended.user += in_seconds(usage.ru_utime);
  own.ended.system += in_seconds(usage.ru_stime);
}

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
      run_counted(body);
    });
    if (!cpus.empty()) keep_to(thread, cpus);
    return thread;
  } catch (const std::system_error& error) {
    fail(ErrorKind::out_of_memory, "cannot start a thread: {}; lower the option 'threads'",
         error.what());
  }
}

CpuTime own_threads_time() {
  OwnThreads& own = OwnThreads::get();
  const std::lock_guard lock(own.mutex);
  CpuTime time = own.ended;
  for (const pid_t thread : own.running) add_time_of(thread, time);
  return time;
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
