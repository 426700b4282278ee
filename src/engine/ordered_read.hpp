// An *ordered read* is work on a caller's stream: later work there waits for its bytes, and the
// host does not. It is a list of *steps*, each of which reads into host memory when the stream
// reaches it. device/bounce_buffer.hpp says why the stream itself then copies to the GPU.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "device/bounce_buffer.hpp"
#include "headrace/load.hpp"
#include "util/cancel.hpp"

namespace headrace::engine {

/// Thread-safe. After a failure or a cancellation the remaining steps do nothing, so the stream
/// always goes on. The destructor waits until the stream has passed the last step.
class OrderedRead {
 public:
  struct Step {
    /// Must not use CUDA. It may fill the buffer and then list copies. The buffer is null if the
    /// read has no stream.
    std::function<void(device::BounceBuffer*)> work;
    std::uint64_t copied_bytes = 0;  ///< About how many bytes those copies have.
    bool copies_to_device = true;
  };

  /// `device` is the stream's GPU. On the host a null stream means none, and the steps run in this
  /// call. `report` is called after they have succeeded.
  OrderedRead(std::vector<Step> steps, DeviceId device, Stream stream,
              std::function<Report()> report);
  OrderedRead(const OrderedRead&) = delete;
  OrderedRead& operator=(const OrderedRead&) = delete;
  ~OrderedRead() { drain(); }

  bool done() const;
  /// Waits, and returns the report or throws the first error. It can be cancelled.
  Report result();
  void cancel();

 private:
  void enqueue(Stream stream);
  void run(const Step& step, device::BounceBuffer* bounce);
  void drain();

  const std::vector<Step> steps_;
  const std::function<Report()> report_;
  CancelSource cancelled_;
  std::exception_ptr error_;  // only steps touch it, until `is_queued_` is false
  mutable std::mutex mutex_;
  std::condition_variable ended_;
  bool is_queued_ = false;
};

}  // namespace headrace::engine
