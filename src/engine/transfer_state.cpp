#include "engine/transfer_state.hpp"

#include "telemetry/counters.hpp"

namespace headrace::engine {

void TransferState::open(const Plan& plan) {
  const std::lock_guard lock(mutex_);
  for (const Chunk& chunk : plan) {
    for (const device::Piece& piece : chunk.pieces) {
      if (piece.item >= open_pieces_.size()) open_pieces_.resize(piece.item + 1);
      ++open_pieces_[piece.item];
    }
  }
  open_chunks_ += plan.size();
}

void TransferState::close(const Chunk& chunk) {
  const std::lock_guard lock(mutex_);
  bool filled_an_item = false;
  for (const device::Piece& piece : chunk.pieces) filled_an_item |= --open_pieces_[piece.item] == 0;
  if (open_chunks_ == 1) report_builder_.mark_idle();
  // Notified under the lock, since a waiter may destroy this state as soon as it has the lock.
  if (--open_chunks_ == 0 || (filled_an_item && item_waiters_ > 0)) changed_.notify_all();
}

void TransferState::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!error_) {
    error_ = std::move(error);
    telemetry::Counters::shared().count_error(error_);
  }
  stopped_.cancel();
  changed_.notify_all();
}

std::exception_ptr TransferState::error() const {
  if (!stopped_.is_cancelled()) return nullptr;
  const std::lock_guard lock(mutex_);
  return error_;
}

bool TransferState::wait_for(std::optional<std::size_t> item, std::chrono::milliseconds timeout) {
  if (is_idle()) return true;
  std::unique_lock lock(mutex_);
  item_waiters_ += item ? 1U : 0U;
  const bool ended = changed_.wait_for(lock, timeout, [&] {
    if (error_ || open_chunks_ == 0) return true;
    return item && (*item >= open_pieces_.size() || open_pieces_[*item] == 0);
  });
  item_waiters_ -= item ? 1U : 0U;
  return ended;
}

void TransferState::drain() {
  if (is_idle()) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return open_chunks_ == 0; });
}

}  // namespace headrace::engine
