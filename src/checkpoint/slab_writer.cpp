#include "checkpoint/slab_writer.hpp"

#include "engine/piece_iterator.hpp"

namespace headrace::checkpoint {

bool SlabWriter::extend_to(std::uint64_t end, engine::ReportBuilder& report_builder) {
  const std::uint64_t size = pool_.slab_size();
  const std::uint64_t needed = align_up(end, size) / size;
  if (needed <= slabs_.size()) return true;
  if (is_refused_ || needed - slabs_.size() > pool_.spare()) return false;
  try {
    while (slabs_.size() < needed) {
      auto slab = pool_.lease(device_);
      if (!slab) return false;
      captures_.push_back({{slab->bytes, slabs_.size() * size, false,
                            pool_.place() == device::SlabPool::Place::device}});
      slabs_.push_back(std::move(slab));
    }
  } catch (const RouteUnavailable& refusal) {
    report_builder.fallback(refusal.reason());
    is_refused_ = true;
    // Memory is short, so free the slabs that were leased for this tensor.
    slabs_.resize(align_up(end_, size) / size);
    captures_.resize(slabs_.size());
    pool_.trim();
  }
  return !is_refused_;
}

std::optional<std::vector<device::Piece>> SlabWriter::add(const SaveTensor& tensor,
                                                          engine::ReportBuilder& report_builder) {
  // With this alignment, no element lies in two slabs, and the GPU copies at its full rate.
  const std::uint64_t begin = align_up(end_, 256);
  if (!extend_to(begin + tensor.info.bytes(), report_builder)) return std::nullopt;
  std::vector<device::Piece> source = tensor.pieces;
  for (device::Piece& piece : source) piece.origin += begin;

  std::vector<device::Piece> copy;
  const std::uint64_t size = pool_.slab_size();
  end_ = begin;
  for (engine::PieceIterator iterator(source, 0, size); !iterator.done();) {
    auto& [destination, pieces] = captures_[end_ / size];
    const std::uint64_t from =
        std::exchange(end_, iterator.take(pieces, end_, destination.offset + size));
    copy.push_back({from - begin, destination.between(from, end_).data(), {}, 0, end_ - from});
  }
  return copy;
}

}  // namespace headrace::checkpoint
