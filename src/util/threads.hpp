// Headrace's own threads: starting them, measuring their CPU time, and a pool for blocking calls.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace headrace::inline util {

/// Starts a named thread that leaves asynchronous signals, such as Ctrl-C, to the program's own
/// threads. It runs only on `cpus`, unless that is empty.
std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body);

struct CpuTime {
  double user = 0;
  double system = 0;
};

/// The CPU time of all threads that `start_thread` has started in this process.
CpuTime own_threads_time();

/// A pool of threads for blocking calls. Threads start as they are needed. Thread-safe.
class BlockingPool {
 public:
  BlockingPool(const char* name, unsigned max_threads) : name_(name), max_threads_(max_threads) {}
  BlockingPool(const BlockingPool&) = delete;
  BlockingPool& operator=(const BlockingPool&) = delete;
  /// Runs the tasks that are still queued, and joins the threads.
  ~BlockingPool();

  /// The task must not throw. If this throws, the task will not run.
  void submit(std::function<void()> task);

 private:
  void add_thread();
  void run();

  const char* const name_;
  const unsigned max_threads_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<std::function<void()>> waiting_;
  std::size_t idle_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace headrace::inline util
