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

Piece Relay::piece_of(std::uint64_t leg, Extent all) const {
  const std::uint64_t begin = std::max(leg * leg_size_, all.offset);
  return {.origin = begin,
          .target = &ring_.bytes()[begin % (legs_ * leg_size_)],
          .count = std::min((leg + 1) * leg_size_, all.end()) - begin};
}

void Relay::run(Store& source, Store* destination, const Poll& poll, const Frames* frames) {
  const Extent all = frames != nullptr ? frames->framing().data() : Extent{0, source.traits().size};
  const std::uint64_t first = all.offset / leg_size_;
  const std::uint64_t end = all.size == 0 ? first : align_up(all.end(), leg_size_) / leg_size_;
  // A server's side needs most of the ring.
  std::uint64_t most_writes = 0;
  if (destination != nullptr) {
    destination->reserve({0, all.end()});
    most_writes = legs_ / 2 + (destination->remote() != nullptr ? legs_ / 4 : 0) -
                  (source.remote() != nullptr ? legs_ / 4 : 0);
  }
  std::deque<Transfer> reads;
  std::deque<Transfer> writes;
  const auto end_oldest = [&](std::deque<Transfer>& transfers) {
    transfers.front().wait(poll);
    transfers.pop_front();
  };
  const auto start = [&](Transfer& transfer, Store& store, const Frames* its, std::uint64_t leg) {
    const Piece piece = piece_of(leg, all);
    transfer.admit(store, its);
    transfer.add(store, {&piece, 1});
  };
  for (std::uint64_t leg = first; leg < end; ++leg) {
    while (reads.size() < legs_ - most_writes && leg + reads.size() < end) {
      const std::uint64_t next = leg + reads.size();
      start(reads.emplace_back(pipeline_, reads_, Terms{Direction::read}), source, frames, next);
    }
    end_oldest(reads);
    if (destination != nullptr) {
      start(writes.emplace_back(pipeline_, writes_, Terms{Direction::write}), *destination, nullptr,
            leg);
    }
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
  add_new(shown.fallbacks, other.fallbacks);
  return shown;
}

}  // namespace headrace
