// Reads and writes that run in the background.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "direction.hpp"
#include "headrace/report.hpp"
#include "per_process.hpp"
#include "settings.hpp"

namespace headrace {

struct IoRequest {
  int fd = -1;
  Direction direction = Direction::read;
  std::uint64_t offset = 0;
  std::span<std::byte> bytes;
  /// Gets the count, which may be short, or -errno. Runs on the queue's thread, and may submit.
  std::function<void(std::int64_t result)> done;

  /// Makes the call on this thread, and gives what `done` would get.
  std::int64_t perform() const;
};

/// Any thread may submit. Every request must have ended before the queue does.
class IoQueue {
 public:
  virtual ~IoQueue() = default;
  virtual void submit(IoRequest request) = 0;
};

/// Null, with errno set, where the kernel refuses io_uring.
std::unique_ptr<IoQueue> make_uring_queue();
/// What that errno means, under this limit.
Reason uring_refusal(int code, std::uint64_t memlock);

/// The best queue that the node allows, made on first use and shared by an engine's files.
class SharedIoQueue : public IoQueue {
 public:
  explicit SharedIoQueue(Settings settings) : settings_(std::move(settings)) {}

  void submit(IoRequest request) override;
  /// Why it is not io_uring, where it has started and is not.
  std::optional<Reason> fallback();

 private:
  struct State {
    std::mutex mutex;
    std::unique_ptr<IoQueue> queue;
    std::optional<Reason> fallback;
  };

  const Settings settings_;
  PerProcess<State> state_;
};

}  // namespace headrace
