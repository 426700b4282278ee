#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "decode_batch.hpp"

namespace headrace {

/// One batch on its lane. A chunk books room, has its frames copied there, and then boards. The
/// batch starts once it is closed and every booking is settled. Thread-safe.
class DecodeFlight {
 public:
  /// The lane and the scratch are its own until its destructor calls `on_end`.
  DecodeFlight(Codec codec, DecodeLane& lane, std::span<std::byte> scratch,
               std::function<void()> on_end);
  DecodeFlight(const DecodeFlight&) = delete;
  DecodeFlight& operator=(const DecodeFlight&) = delete;
  ~DecodeFlight();

  /// The order's memory; or none, if it does not fit, which closes the batch.
  std::span<std::byte> book(const DecodeOrder& order);
  /// Each booking is settled by one of these. Who has boarded must `land`.
  void board(const DecodeOrder& order, std::span<std::byte> room);
  void cancel();

  /// Closes the batch, waits for its end, and gives its failure.
  std::exception_ptr land();
  /// The first member to ask gets them.
  std::vector<Span> take_phases();

 private:
  void launch_if_due();

  DecodeLane& lane_;
  const std::function<void()> on_end_;
  const std::uint64_t scratch_size_;

  std::mutex mutex_;  // guards what follows
  std::condition_variable launched_;
  DecodeBatch batch_;
  DecodeDemand booked_;
  unsigned unsettled_ = 0;
  std::atomic<bool> is_closed_ = false;
  bool is_launched_ = false;
  std::unique_ptr<Fence> fence_;
  std::exception_ptr error_;
  std::vector<Span> phases_;
};

}  // namespace headrace
