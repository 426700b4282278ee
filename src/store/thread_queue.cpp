#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <vector>

#include "headrace/error.hpp"
#include "read_queue.hpp"
#include "threads.hpp"

namespace headrace {
namespace {

class ThreadQueue final : public ReadQueue {
 public:
  explicit ThreadQueue(unsigned depth) : depth_(depth) { threads_.reserve(depth); }
  ThreadQueue(const ThreadQueue&) = delete;
  ThreadQueue& operator=(const ThreadQueue&) = delete;

  ~ThreadQueue() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    queued_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void submit(ReadRequest request) override {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() >= idle_ && threads_.size() < depth_) add_thread();
    waiting_.push_back(std::move(request));
    queued_.notify_one();
  }

 private:
  void add_thread() {
    try {
      threads_.push_back(start_thread("headrace-pread", {}, [this] { run(); }));
    } catch (const Error&) {
      if (threads_.empty()) throw;  // otherwise the queue is only shallower
    }
  }

  void run() {
    for (;;) {
      std::unique_lock lock(mutex_);
      ++idle_;
      queued_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
      --idle_;
      if (waiting_.empty()) return;
      const ReadRequest request = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      const ssize_t count = ::pread(request.fd, request.out.data(), request.out.size(),
                                    static_cast<off_t>(request.offset));
      request.done(count < 0 ? -errno : count);
    }
  }

  const unsigned depth_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<ReadRequest> waiting_;
  std::size_t idle_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<ReadQueue> make_thread_queue(unsigned depth) {
  return std::make_unique<ThreadQueue>(depth);
}

}  // namespace headrace
