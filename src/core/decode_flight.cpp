#include "decode_flight.hpp"

#include <utility>

namespace headrace {

DecodeFlight::DecodeFlight(Codec codec, DecodeLane& lane, std::span<std::byte> scratch,
                           std::function<void()> on_end)
    : lane_(lane), on_end_(std::move(on_end)), scratch_size_(scratch.size()) {
  batch_.codec = codec;
  batch_.spare = scratch;
}

DecodeFlight::~DecodeFlight() { on_end_(); }

std::span<std::byte> DecodeFlight::book(const DecodeOrder& order) {
  // A closed one keeps its lock while it lands.
  if (is_closed_) return {};
  const std::lock_guard lock(mutex_);
  const DecodeDemand wanted = booked_ + order.demand;
  if (is_closed_ || order.run.frames->codec() != batch_.codec ||
      lane_.size_for(batch_.codec, wanted) > scratch_size_) {
    is_closed_ = true;
    launch_if_due();
    return {};
  }
  booked_ = wanted;
  ++unsettled_;
  const std::uint64_t size = order.demand.memory;
  return std::exchange(batch_.spare, batch_.spare.subspan(size)).first(size);
}

void DecodeFlight::board(const DecodeOrder& order, std::span<std::byte> room) {
  const std::lock_guard lock(mutex_);
  try {
    batch_.add(order, room);
  } catch (...) {
    error_ = std::current_exception();
  }
  --unsettled_;
  launch_if_due();
}

void DecodeFlight::cancel() {
  const std::lock_guard lock(mutex_);
  --unsettled_;
  launch_if_due();
}

void DecodeFlight::launch_if_due() {
  if (!is_closed_ || unsettled_ > 0 || std::exchange(is_launched_, true)) return;
  try {
    if (!error_ && batch_.chunks > 0) fence_ = lane_.launch(batch_);
  } catch (...) {
    error_ = std::current_exception();
  }
  launched_.notify_all();
}

std::exception_ptr DecodeFlight::land() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  launch_if_due();
  launched_.wait(lock, [&] { return is_launched_; });
  try {
    if (const auto fence = std::exchange(fence_, nullptr)) {
      fence->wait();
      phases_ = fence->phases();
    }
  } catch (...) {
    error_ = std::current_exception();
  }
  return error_;
}

std::vector<Span> DecodeFlight::take_phases() {
  const std::lock_guard lock(mutex_);
  return std::exchange(phases_, {});
}

}  // namespace headrace
