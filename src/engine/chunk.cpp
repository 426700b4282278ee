#include "engine/chunk.hpp"

#include <algorithm>

namespace headrace::engine {
namespace {

// A piece within one dense row needs no layout, so a device can batch it with others.
device::Piece simplified(const device::Piece& piece) {
  const device::Transform& transform = piece.transform;
  if (!transform.layout) return piece;
  const device::Axis& row = transform.layout->axes[transform.layout->rank - 1];
  if (piece.first % row.size + piece.count > row.size || !device::is_dense({&row, 1}, transform)) {
    return piece;
  }
  return {piece.begin(),
          piece.first_target(),
          {transform.from, transform.to, nullptr, transform.overflow},
          0,
          piece.count,
          piece.item,
          piece.sums};
}

}  // namespace

std::uint64_t Chunk::bytes() const {
  std::uint64_t total = 0;
  for (const device::Piece& piece : pieces) total += piece.bytes();
  return total;
}

std::uint64_t Chunk::size() const {
  std::uint64_t total = 0;
  for (const Extent& extent : extents) total += extent.size;
  return total;
}

std::optional<std::vector<device::Piece>> Chunk::pieces_in_slot() const {
  const auto has_layout = [](const device::Piece& piece) {
    return piece.transform.layout != nullptr;
  };
  if (extents.size() == 1 && std::ranges::none_of(pieces, has_layout)) return std::nullopt;
  std::vector<device::Piece> rearranged;
  rearranged.reserve(pieces.size());
  auto extent = extents.begin();
  std::uint64_t offset_in_slot = extent->offset;
  for (const device::Piece& piece : pieces) {
    while (!frames && piece.end() > extent->end()) offset_in_slot += extent++->size;
    // An origin may wrap below zero. The offsets of the piece's own elements do not.
    rearranged.emplace_back(simplified(piece)).origin += offset_in_slot - extent->offset;
  }
  return rearranged;
}

}  // namespace headrace::engine
