#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "device/decode_batch.hpp"

namespace headrace::engine {

/// A batch of frames that is being gathered or decoded on one lane. Thread-safe.
///
/// Each chunk reserves scratch memory, has its frames copied there, and is then added. The batch
/// launches once it is closed and every reservation has been used or cancelled.
class PendingBatch {
 public:
  /// The batch has sole use of the lane and the scratch until its destructor calls `on_end`.
  PendingBatch(Codec codec, device::DecodeLane& lane, std::span<std::byte> scratch,
               std::function<void()> on_end);
  PendingBatch(const PendingBatch&) = delete;
  PendingBatch& operator=(const PendingBatch&) = delete;
  ~PendingBatch();

  /// Returns the scratch for the request. If that does not fit, closes the batch and returns
  /// nothing.
  std::span<std::byte> reserve(const device::DecodeRequest& request);
  /// Every reservation ends with one of these two calls. After `add_chunk` the caller must `wait`.
  void add_chunk(const device::DecodeRequest& request, std::span<std::byte> room);
  void cancel_reservation();

  /// Closes the batch, waits for its end, and returns its error or null.
  std::exception_ptr wait();
  /// The batch's timed phases. Only the first caller gets them.
  std::vector<Span> take_phases();

 private:
  void launch_if_due();

  device::DecodeLane& lane_;
  const std::function<void()> on_end_;
  const std::uint64_t scratch_size_;

  std::mutex mutex_;  // guards what follows
  std::condition_variable launched_;
  device::DecodeBatch batch_;
  device::DecodeDemand reserved_;
  unsigned open_reservations_ = 0;
  std::atomic<bool> is_closed_ = false;
  bool is_launched_ = false;
  std::unique_ptr<device::Fence> fence_;
  std::exception_ptr error_;
  std::vector<Span> phases_;
};

}  // namespace headrace::engine
