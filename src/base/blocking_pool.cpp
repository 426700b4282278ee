#include "blocking_pool.hpp"

#include "headrace/error.hpp"
#include "threads.hpp"

namespace headrace {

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
  if (waiting_.size() >= idle_ && threads_.size() < most_) add_thread();
  waiting_.push_back(std::move(task));
  queued_.notify_one();
}

void BlockingPool::add_thread() {
  threads_.reserve(most_);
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

}  // namespace headrace
