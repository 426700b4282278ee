#include "chunk.hpp"

#include <algorithm>

namespace headrace {
namespace {

// A part of one dense row needs no layout, so a device can batch it with others.
Piece simplified(const Piece& piece) {
  const Transform& transform = piece.transform;
  if (!transform.layout) return piece;
  const Axis& row = transform.layout->axes[transform.layout->rank - 1];
  if (piece.first % row.size + piece.count > row.size || !is_dense({&row, 1}, transform)) {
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
  for (const Piece& piece : pieces) total += piece.bytes();
  return total;
}

std::uint64_t Chunk::size() const {
  std::uint64_t total = 0;
  for (const Extent& extent : extents) total += extent.size;
  return total;
}

std::optional<std::vector<Piece>> Chunk::pieces_in_slot() const {
  const auto has_layout = [](const Piece& piece) { return piece.transform.layout != nullptr; };
  if (extents.size() == 1 && std::ranges::none_of(pieces, has_layout)) return std::nullopt;
  std::vector<Piece> packed;
  packed.reserve(pieces.size());
  auto extent = extents.begin();
  std::uint64_t packed_offset = extent->offset;
  for (const Piece& piece : pieces) {
    while (!frames && piece.end() > extent->end()) packed_offset += extent++->size;
    // An origin may wrap below zero. The offsets of the piece's own elements do not.
    packed.emplace_back(simplified(piece)).origin += packed_offset - extent->offset;
  }
  return packed;
}

}  // namespace headrace
