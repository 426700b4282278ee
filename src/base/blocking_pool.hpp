#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

/// Threads for calls that sleep, started as they are needed. Any thread may use it.
class BlockingPool {
 public:
  BlockingPool(const char* name, unsigned most_threads) : name_(name), most_(most_threads) {}
  BlockingPool(const BlockingPool&) = delete;
  BlockingPool& operator=(const BlockingPool&) = delete;
  /// Runs what is still queued.
  ~BlockingPool();

  /// The task must not throw. If this throws, the task will not run.
  void submit(std::function<void()> task);

 private:
  void add_thread();
  void run();

  const char* const name_;
  const unsigned most_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<std::function<void()>> waiting_;
  std::size_t idle_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace headrace
