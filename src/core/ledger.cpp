#include "ledger.hpp"

#include "counters.hpp"

namespace headrace {

void Ledger::open(const Plan& plan) {
  const std::lock_guard lock(mutex_);
  for (const Chunk& chunk : plan) {
    for (const Piece& piece : chunk.pieces) {
      if (piece.item >= open_pieces_.size()) open_pieces_.resize(piece.item + 1);
      ++open_pieces_[piece.item];
    }
  }
  open_chunks_ += plan.size();
}

void Ledger::close(const Chunk& chunk) {
  const std::lock_guard lock(mutex_);
  bool filled_an_item = false;
  for (const Piece& piece : chunk.pieces) filled_an_item |= --open_pieces_[piece.item] == 0;
  if (open_chunks_ == 1) tally_.fell_idle();
  // Notified under the lock: a waiter may destroy the ledger as soon as it has the lock.
  if (--open_chunks_ == 0 || (filled_an_item && item_waiters_ > 0)) changed_.notify_all();
}

void Ledger::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!error_) {
    error_ = std::move(error);
    Counters::shared().count_error(error_);
  }
  has_error_ = true;
  changed_.notify_all();
}

std::exception_ptr Ledger::error() const {
  if (!has_error_) return nullptr;
  const std::lock_guard lock(mutex_);
  return error_;
}

bool Ledger::wait_for(std::optional<std::size_t> item, std::chrono::milliseconds timeout) {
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

void Ledger::drain() {
  if (is_idle()) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return open_chunks_ == 0; });
}

}  // namespace headrace
