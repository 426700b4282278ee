#include "storage/local/io_queue.hpp"

#include <sys/resource.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "node/system.hpp"
#include "telemetry/counters.hpp"
#include "util/error.hpp"
#include "util/threads.hpp"

namespace headrace::storage::local {
namespace {

class ThreadQueue final : public IoQueue {
 public:
  explicit ThreadQueue(unsigned depth) : pool_("headrace-pread", depth) {}
  void submit(IoRequest request) override {
    pool_.submit([request = std::move(request)] { request.done(request.perform()); });
  }

 private:
  BlockingPool pool_;
};

}  // namespace

Reason uring_refusal(int code, std::uint64_t memlock) {
  if (code == ENOMEM && memlock != RLIM_INFINITY) {
    return {
        "memlock_low",
        fmt::format(
            "io_uring does not fit in the memlock limit of {} bytes, so threads read with pread.",
            memlock),
        "Raise it with 'ulimit -l', or Docker's '--ulimit memlock=-1'."};
  }
  return {"io_uring_refused",
          fmt::format("io_uring is refused ({}), so threads read with pread.", errno_text(code)),
          "Allow io_uring in the container's seccomp profile and in kernel.io_uring_disabled."};
}

std::int64_t IoRequest::perform() const {
  // The pauses double, and add up to 0.4 s.
  constexpr unsigned max_retries = 12;
  constexpr std::chrono::microseconds first_pause{100};
  const auto at = static_cast<off_t>(offset);
  for (unsigned retries = 0;; ++retries) {
    const ssize_t count = direction == Direction::read
                              ? ::pread(fd, bytes.data(), bytes.size(), at)
                              : ::pwrite(fd, bytes.data(), bytes.size(), at);
    if (count >= 0) return count;
    if (errno != EAGAIN || retries == max_retries) return -errno;
    telemetry::Counters::shared().count_retry("would_block");
    std::this_thread::sleep_for(first_pause * (1U << retries));
  }
}

void SharedIoQueue::submit(IoRequest request) {
  State& state = state_.get();
  std::unique_lock lock(state.mutex);
  if (!state.queue) {
    if (settings_.io_uring) state.queue = make_uring_queue();
    if (!state.queue) {
      state.fallback =
          settings_.io_uring
              ? uring_refusal(errno, node::memlock_limit())
              : Reason{"io_uring_disabled",
                       "The option io_uring is false, so threads read with pread.", ""};
      // The depth is for each drive. The pool starts a thread only when a request needs one.
      state.queue = std::make_unique<ThreadQueue>(4 * static_cast<unsigned>(settings_.queue_depth));
    }
  }
  lock.unlock();
  state.queue->submit(std::move(request));
}

std::optional<Reason> SharedIoQueue::fallback() {
  State& state = state_.get();
  const std::lock_guard lock(state.mutex);
  return state.fallback;
}

}  // namespace headrace::storage::local
