// The io_uring queue. One thread owns the ring. The kernel finishes a request in the thread that
// submitted it, so submitting from the workers would make reads wait for whatever those are doing.
#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <deque>
#include <thread>

#include "storage/local/io_queue.hpp"
#include "telemetry/counters.hpp"
#include "util/handles.hpp"
#include "util/threads.hpp"

namespace headrace::storage::local {
namespace {

// A ring may get the address of one that has ended. liburing maps them by raw system calls, so
// only this counter shows ThreadSanitizer that the new ring comes after the old one.
std::atomic<unsigned> ended_rings = 0;

class UringQueue final : public IoQueue {
 public:
  UringQueue() = default;
  UringQueue(const UringQueue&) = delete;
  UringQueue& operator=(const UringQueue&) = delete;

  ~UringQueue() override {
    if (thread_.joinable()) {
      {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
      }
      eventfd_write(wakeup_.get(), 1);
      thread_.join();
    }
    if (!has_ring_) return;
    ended_rings.fetch_add(1, std::memory_order_release);
    io_uring_queue_exit(&ring_);
  }

  // Sets up the ring and its thread. Returns 0, or the errno of the refusal.
  int start() {
    wakeup_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wakeup_) return errno;
    io_uring_params sizes{.cq_entries = max_in_flight, .flags = IORING_SETUP_CQSIZE};
    if (const int result = io_uring_queue_init_params(entries, &ring_, &sizes); result < 0)
      return -result;
    has_ring_ = true;
    static_cast<void>(ended_rings.load(std::memory_order_acquire));
    // This feature came with IORING_OP_READ, in Linux 5.6.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) return ENOSYS;
    // A filter may allow the ring and still refuse to enter it.
    io_uring_prep_nop(io_uring_get_sqe(&ring_));
    if (const int result = io_uring_submit_and_wait(&ring_, 1); result < 0) return -result;
    io_uring_cq_advance(&ring_, 1);
    thread_ = start_thread("headrace-uring", {}, [this] { run(); });
    return 0;
  }

  void submit(IoRequest request) override {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::make_unique<Submission>(Submission{std::move(request)}));
    // If other requests are waiting, the thread was woken already, or wakes when a request ends.
    if (waiting_.size() == 1) eventfd_write(wakeup_.get(), 1);
  }

 private:
  // Random reads of 4 KiB gain from this depth. The submission queue is shorter, since a kernel may
  // count the ring against the memlock limit.
  static constexpr unsigned max_in_flight = 512;
  static constexpr unsigned entries = 128;

  struct Submission {
    IoRequest request;
    bool is_retry = false;
  };

  void run() {
    while (prepare()) {
      // What the kernel did not take stays in the ring, and goes with the next call. A full
      // submission queue may have left requests waiting, so the call does not sleep then.
      if (io_uring_submit_and_wait(&ring_, io_uring_sq_space_left(&ring_) > 1 ? 1 : 0) < 0)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      for (io_uring_cqe* event = nullptr; io_uring_peek_cqe(&ring_, &event) == 0;) {
        std::unique_ptr<Submission> submission(
            static_cast<Submission*>(io_uring_cqe_get_data(event)));
        const int result = event->res;
        io_uring_cqe_seen(&ring_, event);
        if (submission) {
          --in_flight_;
          complete(std::move(submission), result);
        } else {
          listening_ = false;
        }
      }
    }
  }

  // The kernel first tries a request without blocking, and reports -EAGAIN if, for example, the
  // drive's queue was full. The retry runs in a kernel worker, which may block. If that gives
  // -EAGAIN too, this thread makes the call itself.
  void complete(std::unique_ptr<Submission> submission, int result) {
    const IoRequest& request = submission->request;
    if (result != -EAGAIN) return request.done(result);
    telemetry::Counters::shared().count_retry("would_block");
    if (std::exchange(submission->is_retry, true)) return request.done(request.perform());
    const std::lock_guard lock(mutex_);
    waiting_.push_front(std::move(submission));
  }

  // Fills the submission queue. False when it is time to stop.
  bool prepare() {
    if (!std::exchange(listening_, true)) {
      eventfd_t wakeups = 0;
      eventfd_read(wakeup_.get(), &wakeups);
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_poll_add(entry, wakeup_.get(), POLLIN);
      io_uring_sqe_set_data(entry, nullptr);
    }
    const std::lock_guard lock(mutex_);
    // One place in each queue is kept for the poll above.
    const auto has_room = [&] {
      return in_flight_ < max_in_flight - 1 && io_uring_sq_space_left(&ring_) > 1;
    };
    for (; !waiting_.empty() && has_room(); ++in_flight_, waiting_.pop_front()) {
      Submission* submission = waiting_.front().release();
      const IoRequest& request = submission->request;
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      io_uring_prep_rw(request.direction == Direction::read ? IORING_OP_READ : IORING_OP_WRITE,
                       entry, request.fd, request.bytes.data(),
                       static_cast<unsigned>(request.bytes.size()), request.offset);
      if (submission->is_retry) io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
      io_uring_sqe_set_data(entry, submission);
    }
    return !stopping_;
  }

  io_uring ring_{};
  bool has_ring_ = false;
  Descriptor wakeup_;       // an eventfd
  bool listening_ = false;  // whether the ring polls wakeup_
  unsigned in_flight_ = 0;

  std::mutex mutex_;  // guards the next two
  std::deque<std::unique_ptr<Submission>> waiting_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace

std::unique_ptr<IoQueue> make_uring_queue() {
  auto queue = std::make_unique<UringQueue>();
  if (const int refusal = queue->start(); refusal != 0) {
    queue.reset();
    errno = refusal;
  }
  return queue;
}

}  // namespace headrace::storage::local
