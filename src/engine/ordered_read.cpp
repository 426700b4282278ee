#include "engine/ordered_read.hpp"

#include "device/gpu.hpp"
#include "util/error.hpp"

namespace headrace::engine {

OrderedRead::OrderedRead(std::vector<Step> steps, DeviceId device, Stream stream,
                         std::function<Report()> report)
    : steps_(std::move(steps)), report_(std::move(report)) {
  if (device.is_host() && stream == nullptr) {
    for (const Step& step : steps_) run(step, nullptr);
    return;
  }
  try {
    device::with_device(device, [&] { enqueue(stream); });
  } catch (...) {
    cancel();
    throw;
  }
}

void OrderedRead::enqueue(Stream stream) {
  const auto bounce = device::lease_bounce_buffer(stream);
  // Each queued function holds this, so the read ends with the last, even if queueing fails.
  is_queued_ = true;
  const std::shared_ptr<void> queued(nullptr, [this](void*) {
    const std::lock_guard lock(mutex_);
    is_queued_ = false;
    ended_.notify_all();
  });
  for (const Step& step : steps_) {
    bounce->enqueue_blocking([this, queued, &step, buffer = bounce.get()] {
      buffer->clear_copies();
      try {
        const CancelScope scope(cancelled_.token());
        check_cancelled();
        run(step, buffer);
      } catch (...) {
        if (!error_) error_ = std::current_exception();
      }
    });
    if (step.copied_bytes > 0) bounce->enqueue_copies(step.copies_to_device, step.copied_bytes);
  }
  bounce->enqueue([queued] {});
}

void OrderedRead::run(const Step& step, device::BounceBuffer* bounce) {
  try {
    if (!error_) step.work(bounce);
  } catch (const Error&) {
    error_ = std::current_exception();
  }
}

bool OrderedRead::done() const {
  const std::lock_guard lock(mutex_);
  return !is_queued_;
}

Report OrderedRead::result() {
  std::unique_lock lock(mutex_);
  wait_cancellably(ended_, lock, [&] { return !is_queued_; });
  if (error_) std::rethrow_exception(error_);
  return report_();
}

void OrderedRead::cancel() {
  cancelled_.cancel();
  drain();
}

void OrderedRead::drain() {
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [&] { return !is_queued_; });
}

}  // namespace headrace::engine
