#include "shelf.hpp"

#include "cutter.hpp"

namespace headrace {

bool Shelf::extend_to(std::uint64_t end, Tally& tally) {
  const std::uint64_t size = pool_.slab_size();
  const std::uint64_t needed = align_up(end, size) / size;
  if (needed <= slabs_.size()) return true;
  if (is_refused_ || needed - slabs_.size() > pool_.spare()) return false;
  try {
    while (slabs_.size() < needed) {
      auto slab = pool_.lease(device_);
      if (!slab) return false;
      captures_.push_back(
          {{slab->bytes, slabs_.size() * size, false, pool_.place() == SlabPool::Place::device}});
      slabs_.push_back(std::move(slab));
    }
  } catch (const Refusal& refusal) {
    tally.fallback(refusal.reason());
    is_refused_ = true;
    // Memory is short, so what this tensor had got so far must not lie idle.
    slabs_.resize(align_up(end_, size) / size);
    captures_.resize(slabs_.size());
    pool_.trim();
  }
  return !is_refused_;
}

std::optional<std::vector<Piece>> Shelf::add(const Outgoing& tensor, Tally& tally) {
  // Aligned, no element lies in two slabs, and the GPU copies at its full rate.
  const std::uint64_t begin = align_up(end_, 256);
  if (!extend_to(begin + tensor.info.bytes(), tally)) return std::nullopt;
  std::vector<Piece> source = tensor.pieces;
  for (Piece& piece : source) piece.origin += begin;

  std::vector<Piece> copy;
  const std::uint64_t size = pool_.slab_size();
  end_ = begin;
  for (Cutter cutter(source, 0, size); !cutter.done();) {
    auto& [landing, pieces] = captures_[end_ / size];
    const std::uint64_t from =
        std::exchange(end_, cutter.take(pieces, end_, landing.offset + size));
    copy.push_back({from - begin, landing.between(from, end_).data(), {}, 0, end_ - from});
  }
  return copy;
}

}  // namespace headrace
