// Queues for asynchronous reads and writes of local files: io_uring, or else threads with pread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "headrace/report.hpp"
#include "node/settings.hpp"
#include "util/extent.hpp"
#include "util/fork.hpp"

namespace headrace::storage::local {

struct IoRequest {
  int fd = -1;
  Direction direction = Direction::read;
  std::uint64_t offset = 0;
  std::span<std::byte> bytes;
  /// Gets the count, which may be short, or -errno. Runs on the queue's thread, and may submit.
  std::function<void(std::int64_t result)> done;

  /// Calls pread or pwrite on this thread, and returns what `done` would get.
  std::int64_t perform() const;
};

/// Thread-safe. Every request must have ended before the queue is destroyed.
class IoQueue {
 public:
  virtual ~IoQueue() = default;
  virtual void submit(IoRequest request) = 0;
};

/// Null, with errno set, if the kernel refuses io_uring.
std::unique_ptr<IoQueue> make_uring_queue();
/// Explains an errno of `make_uring_queue`, given the process's memlock limit.
Reason uring_refusal(int code, std::uint64_t memlock);

/// The best queue that the node allows, made on first use and shared by an engine's files.
class SharedIoQueue : public IoQueue {
 public:
  explicit SharedIoQueue(node::Settings settings) : settings_(std::move(settings)) {}

  void submit(IoRequest request) override;
  /// Why the queue is not io_uring. Unset if it is, or if nothing was submitted yet.
  std::optional<Reason> fallback();

 private:
  struct State {
    std::mutex mutex;
    std::unique_ptr<IoQueue> queue;
    std::optional<Reason> fallback;
  };

  const node::Settings settings_;
  PerProcess<State> state_;
};

}  // namespace headrace::storage::local
