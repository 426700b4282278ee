#include "relay.hpp"

#include <algorithm>

namespace headrace {

Relay::Relay(Runtime& runtime)
    : pipeline_(runtime.pipeline(DeviceId())),
      leg_size_(pipeline_.sizing().slot_size),
      legs_(runtime.settings().pinned_budget / leg_size_),
      ring_(legs_ * leg_size_, std::nullopt) {
  if (ring_.bytes().empty()) throw std::bad_alloc();
}

void Relay::start(std::deque<Transfer>& transfers, Direction direction, Store& store,
                  std::uint64_t leg, std::uint64_t size) {
  Transfer& transfer = transfers.emplace_back(
      pipeline_, direction == Direction::read ? reads_ : writes_, Terms{direction});
  const std::uint64_t offset = leg * leg_size_;
  const Piece piece{.origin = offset,
                    .target = &ring_.bytes()[leg % legs_ * leg_size_],
                    .count = std::min(leg_size_, size - offset)};
  transfer.admit(store);
  transfer.add(store, {&piece, 1});
}

void Relay::run(Store& source, Store* destination, const Poll& poll) {
  const std::uint64_t size = source.traits().size;
  const std::uint64_t count = align_up(size, leg_size_) / leg_size_;
  // A server's side needs most of the ring.
  std::uint64_t most_writes = 0;
  if (destination != nullptr) {
    destination->reserve({0, size});
    most_writes = legs_ / 2 + (destination->remote() != nullptr ? legs_ / 4 : 0) -
                  (source.remote() != nullptr ? legs_ / 4 : 0);
  }
  std::deque<Transfer> reads;
  std::deque<Transfer> writes;
  const auto end_oldest = [&](std::deque<Transfer>& transfers) {
    transfers.front().wait(poll);
    transfers.pop_front();
  };
  for (std::uint64_t leg = 0; leg < count; ++leg) {
    while (reads.size() < legs_ - most_writes && leg + reads.size() < count) {
      start(reads, Direction::read, source, leg + reads.size(), size);
    }
    end_oldest(reads);
    if (destination != nullptr) start(writes, Direction::write, *destination, leg, size);
    if (writes.size() > most_writes) end_oldest(writes);
    if (poll) poll();
  }
  while (!writes.empty()) end_oldest(writes);
}

Report Relay::report() const {
  Report shown = reads_.report();
  Report other = writes_.report();
  if (other.routes.contains(Route::remote) && !shown.routes.contains(Route::remote))
    std::swap(shown, other);
  for (const Reason& reason : other.fallbacks) {
    if (std::ranges::count(shown.fallbacks, reason.code, &Reason::code) == 0)
      shown.fallbacks.push_back(reason);
  }
  return shown;
}

}  // namespace headrace
