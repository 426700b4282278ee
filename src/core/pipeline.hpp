#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backlog.hpp"

namespace headrace {

/// The threads that run plans for one device. Every chunk takes the same steps:
///
///   lease -> read or map -> deliver -> wait for the fence -> release
///
/// Workers read and deliver. One more thread sleeps on the fences, in order.
class Pipeline {
 public:
  Pipeline(std::unique_ptr<Device> device, Sizing sizing);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  /// Every transfer must have drained.
  ~Pipeline();

  Device& device() const { return *device_; }
  const Sizing& sizing() const { return sizing_; }

  /// Plans the pieces, opens their chunks in the ledger, and queues them.
  void submit(std::span<const Piece> pieces, const ChooseRoute& choose, Store& store,
              Ledger& ledger);
  /// Closes the chunks of a failed ledger that have not started.
  void withdraw(Ledger& ledger);

 private:
  void stop();
  void work();
  void retire();
  void advance(std::unique_ptr<Job>& job);
  void start_staged_read(std::unique_ptr<Job>& job);
  bool leave_to_pinning_worker(std::unique_ptr<Job>& job);
  void resubmit_cached(const Job& job);
  void deliver_slot(Job& job);
  void recover(Job& job, const std::exception_ptr& error);
  void finish(std::unique_ptr<Job> job, bool delivered);

  const std::unique_ptr<Device> device_;
  const Sizing sizing_;

  std::mutex mutex_;  // guards what follows; never held during I/O or a device call
  Backlog backlog_;
  std::deque<std::unique_ptr<Job>> fenced_;
  bool stopping_ = false;
  std::condition_variable runnable_;
  std::condition_variable fence_queued_;

  std::vector<std::thread> threads_;
};

}  // namespace headrace
