#include "engine/store_copier.hpp"

#include <algorithm>
#include <array>

namespace headrace::engine {

void StoreCopier::run(storage::Store& source, storage::Store* destination,
                      const codec::Frames* frames) {
  const Extent all = frames != nullptr ? frames->framing().data() : Extent{0, source.traits().size};
  // A byte's place in its buffer is its offset modulo the buffer's size, so that O_DIRECT needs no
  // slot.
  const std::uint64_t size = ring_.buffer_size();
  const std::uint64_t start = align_down(all.offset, size);
  const auto piece_of = [&](const RingBatch& batch) {
    const std::uint64_t block = start + batch.number * size;
    const std::uint64_t begin = std::max(block, all.offset);
    return std::array{device::Piece{.origin = begin,
                                    .target = &batch.buffer[begin - block],
                                    .count = std::min(block + size, all.end()) - begin}};
  };
  RingStages stages{.reads_remote = source.remote() != nullptr};
  stages.read = [&](RingBatch& batch) {
    batch.start(ring_.pipeline(), reads_, {Direction::read}, source, piece_of(batch), frames);
  };
  if (destination != nullptr) {
    destination->reserve({0, all.end()});
    stages.writes_remote = destination->remote() != nullptr;
    stages.write = [&](RingBatch& batch) {
      batch.start(ring_.pipeline(), writes_, {Direction::write}, *destination, piece_of(batch));
    };
  }
  ring_.run(all.size == 0 ? 0 : (align_up(all.end(), size) - start) / size, stages);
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
