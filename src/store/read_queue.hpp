// Reads that run in the background.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "headrace/report.hpp"
#include "per_process.hpp"
#include "settings.hpp"

namespace headrace {

struct ReadRequest {
  int fd = -1;
  std::uint64_t offset = 0;
  std::span<std::byte> out;
  /// Gets the count, which may be short, or -errno. Runs on the queue's thread, and may submit.
  std::function<void(std::int64_t result)> done;
};

/// Any thread may submit. Every request must have ended before the queue does.
class ReadQueue {
 public:
  virtual ~ReadQueue() = default;
  virtual void submit(ReadRequest request) = 0;
};

/// Null, with errno set, where the kernel refuses io_uring.
std::unique_ptr<ReadQueue> make_uring_queue();
/// Up to `depth` threads that sleep in pread.
std::unique_ptr<ReadQueue> make_thread_queue(unsigned depth);

/// The best queue that the node allows, made on first use and shared by an engine's files.
class SharedReadQueue : public ReadQueue {
 public:
  explicit SharedReadQueue(const Settings& settings) : settings_(settings) {}

  void submit(ReadRequest request) override;
  /// Why it is not io_uring, where it has started and is not.
  std::optional<Reason> fallback();

 private:
  struct State {
    std::mutex mutex;
    std::unique_ptr<ReadQueue> queue;
    std::optional<Reason> fallback;
  };

  const Settings settings_;
  PerProcess<State> state_;
};

}  // namespace headrace
