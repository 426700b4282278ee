#include "engine/store_copier.hpp"

#include <algorithm>

namespace headrace::engine {

StoreCopier::StoreCopier(Runtime& runtime)
    : pipeline_(runtime.pipeline(DeviceId())),
      block_size_(pipeline_.sizing().slot_size),
      ring_blocks_(runtime.settings().pinned_budget / block_size_),
      ring_(ring_blocks_ * block_size_, std::nullopt) {
  if (ring_.bytes().empty()) throw std::bad_alloc();
}

device::Piece StoreCopier::piece_of(std::uint64_t block, Extent all) const {
  const std::uint64_t begin = std::max(block * block_size_, all.offset);
  return {.origin = begin,
          .target = &ring_.bytes()[begin % (ring_blocks_ * block_size_)],
          .count = std::min((block + 1) * block_size_, all.end()) - begin};
}

void StoreCopier::run(storage::Store& source, storage::Store* destination,
                      const codec::Frames* frames) {
  const Extent all = frames != nullptr ? frames->framing().data() : Extent{0, source.traits().size};
  const std::uint64_t first = all.offset / block_size_;
  const std::uint64_t end = all.size == 0 ? first : align_up(all.end(), block_size_) / block_size_;
  // Whichever side is a server gets three quarters of the ring.
  std::uint64_t max_writes = 0;
  if (destination != nullptr) {
    destination->reserve({0, all.end()});
    max_writes = ring_blocks_ / 2 + (destination->remote() != nullptr ? ring_blocks_ / 4 : 0) -
                 (source.remote() != nullptr ? ring_blocks_ / 4 : 0);
  }
  std::deque<Transfer> reads;
  std::deque<Transfer> writes;
  const auto end_oldest = [&](std::deque<Transfer>& transfers) {
    transfers.front().wait();
    transfers.pop_front();
  };
  const auto start = [&](Transfer& transfer, storage::Store& store,
                         const codec::Frames* store_frames, std::uint64_t block) {
    const device::Piece piece = piece_of(block, all);
    transfer.admit(store, store_frames);
    transfer.add(store, {&piece, 1});
  };
  for (std::uint64_t block = first; block < end; ++block) {
    while (reads.size() < ring_blocks_ - max_writes && block + reads.size() < end) {
      const std::uint64_t next = block + reads.size();
      start(reads.emplace_back(pipeline_, reads_, TransferConfig{Direction::read}), source, frames,
            next);
    }
    end_oldest(reads);
    if (destination != nullptr) {
      start(writes.emplace_back(pipeline_, writes_, TransferConfig{Direction::write}), *destination,
            nullptr, block);
    }
    if (writes.size() > max_writes) end_oldest(writes);
    check_cancelled();
  }
  while (!writes.empty()) end_oldest(writes);
}

Report StoreCopier::report() const {
  Report main_hop = reads_.report();
  Report other = writes_.report();
  if (other.routes.contains(Route::remote) && !main_hop.routes.contains(Route::remote))
    std::swap(main_hop, other);
  main_hop.merge(other, Report::Merge::same_bytes);
  return main_hop;
}

}  // namespace headrace::engine
