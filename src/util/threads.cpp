#include "util/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <mutex>
#include <set>
#include <system_error>
#include <vector>

#include "headrace/error.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::inline util {
namespace {

// Blocks asynchronous signals while a thread is created. The new thread inherits the mask, so it
// never runs without it.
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
  static OwnThreads& get() { return one_per_process<OwnThreads>(); }

  std::mutex mutex;
  std::set<pid_t> running;
  CpuTime ended;
};

void add_time_of(pid_t thread, CpuTime& time) {
  const std::string line =
      read_small_file(fmt::format("/proc/self/task/{}/stat", thread)).value_or("");
  // The user and system times are the 12th and 13th fields after the name, in ticks.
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

void set_affinity(std::thread& thread, std::span<const int> cpus) {
  std::vector<cpu_set_t> mask(static_cast<std::size_t>(std::ranges::max(cpus)) / CPU_SETSIZE + 1);
  const std::size_t size = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, size, mask.data());
  pthread_setaffinity_np(thread.native_handle(), size, mask.data());
}

}  // namespace

std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body) {
  try {
    // A child that is forked while glibc clears a stack for reuse frees that stack's data again.
    const ForkDelay delay;
    const SignalsBlocked blocked;
    std::thread thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      run_counted(body);
    });
    if (!cpus.empty()) set_affinity(thread, cpus);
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

BlockingPool::~BlockingPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void BlockingPool::submit(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (waiting_.size() >= idle_ && threads_.size() < max_threads_) add_thread();
  waiting_.push_back(std::move(task));
  queued_.notify_one();
}

void BlockingPool::add_thread() {
  threads_.reserve(max_threads_);
  try {
    threads_.push_back(start_thread(name_, {}, [this] { run(); }));
  } catch (const Error&) {
    if (threads_.empty()) throw;  // otherwise the pool is only smaller
  }
}

void BlockingPool::run() {
  for (;;) {
    std::unique_lock lock(mutex_);
    ++idle_;
    queued_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    --idle_;
    if (waiting_.empty()) return;
    const auto task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace headrace::inline util
