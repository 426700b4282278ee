#include "engine/pending_batch.hpp"

#include <utility>

namespace headrace::engine {

PendingBatch::PendingBatch(Codec codec, device::DecodeLane& lane, std::span<std::byte> scratch,
                           std::function<void()> on_end)
    : lane_(lane), on_end_(std::move(on_end)), scratch_size_(scratch.size()) {
  batch_.codec = codec;
  batch_.spare = scratch;
}

PendingBatch::~PendingBatch() { on_end_(); }

std::span<std::byte> PendingBatch::reserve(const device::DecodeRequest& request) {
  // `wait` holds the lock for as long as the GPU works, so test this before locking.
  if (is_closed_) return {};
  const std::lock_guard lock(mutex_);
  const device::DecodeDemand wanted = reserved_ + request.demand;
  if (is_closed_ || request.run.frames->codec() != batch_.codec ||
      lane_.size_for(batch_.codec, wanted) > scratch_size_) {
    is_closed_ = true;
    launch_if_due();
    return {};
  }
  reserved_ = wanted;
  ++open_reservations_;
  const std::uint64_t size = request.demand.memory;
  return std::exchange(batch_.spare, batch_.spare.subspan(size)).first(size);
}

void PendingBatch::add_chunk(const device::DecodeRequest& request, std::span<std::byte> room) {
  const std::lock_guard lock(mutex_);
  try {
    batch_.add(request, room);
  } catch (...) {
    error_ = std::current_exception();
  }
  --open_reservations_;
  launch_if_due();
}

void PendingBatch::cancel_reservation() {
  const std::lock_guard lock(mutex_);
  --open_reservations_;
  launch_if_due();
}

void PendingBatch::launch_if_due() {
  if (!is_closed_ || open_reservations_ > 0 || std::exchange(is_launched_, true)) return;
  try {
    if (!error_ && batch_.chunks > 0) fence_ = lane_.launch(batch_);
  } catch (...) {
    error_ = std::current_exception();
  }
  launched_.notify_all();
}

std::exception_ptr PendingBatch::wait() {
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

std::vector<Span> PendingBatch::take_phases() {
  const std::lock_guard lock(mutex_);
  return std::exchange(phases_, {});
}

}  // namespace headrace::engine
