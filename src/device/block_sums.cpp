#include "device/block_sums.hpp"

#include <algorithm>
#include <stdexcept>

#include "util/crc32c.hpp"

namespace headrace::device {
namespace {

std::optional<Piece> checksum_only_piece(const Piece& beside, std::uint64_t begin,
                                         std::uint64_t end) {
  if (begin >= end) return std::nullopt;
  return Piece{.origin = begin, .count = end - begin, .item = beside.item, .sums = beside.sums};
}

}  // namespace

Extent BlockSums::block_at(std::uint64_t offset) const {
  const std::uint64_t begin = tensor_.offset + align_down(offset - tensor_.offset, block_size_);
  return {begin, std::min(block_size_, tensor_.end() - begin)};
}

void BlockSums::add(Extent range, std::uint32_t remainder) {
  const Extent block = block_at(range.offset);
  if (range.size < block.size) {
    remainder = crc_move_past(remainder, block.end() - range.end());
    const std::lock_guard lock(mutex_);
    Partial& partial = partial_[block.offset];
    remainder = partial.remainder ^= remainder;
    partial.size += range.size;
    if (partial.size != block.size) return;
    partial_.erase(block.offset);
  }
  on_block((block.offset - tensor_.offset) / block_size_, crc_finish(remainder, block.size));
}

void BlockSums::check_complete() const {
  const std::lock_guard lock(mutex_);
  if (!partial_.empty()) throw std::logic_error("a block was summed only in part");
}

std::vector<Segment> segments_of(std::span<const Piece> pieces) {
  std::vector<Segment> segments;
  for (std::uint32_t i = 0; i < pieces.size(); ++i) {
    const Piece& piece = pieces[i];
    if (piece.sums == nullptr) continue;
    const std::uint64_t begin = piece.begin();
    const std::uint64_t end = piece.end();
    for (std::uint64_t at = begin; at < end; at += segments.back().size) {
      // Segments are cut back from the block's end, so that crc_move_past mostly gets round
      // numbers.
      const std::uint64_t left = piece.sums->block_at(at).end() - at;
      const std::uint64_t size = std::min(end - at, (left - 1) % Segment::longest + 1);
      segments.push_back({i, static_cast<std::uint32_t>(size), at - begin});
    }
  }
  return segments;
}

void add_to_checksums(std::span<const Piece> pieces, std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    const Piece& piece = pieces[segment.piece];
    piece.sums->add({piece.begin() + segment.skip, segment.size}, segment.remainder);
  }
}

std::optional<Piece> checksum_prefix(const Piece& piece, std::uint64_t reached) {
  const std::uint64_t begin = piece.begin();
  return checksum_only_piece(piece, std::max(reached, piece.sums->block_at(begin).offset), begin);
}

std::optional<Piece> checksum_suffix(const Piece& piece, std::uint64_t next) {
  const std::uint64_t end = piece.end();
  return checksum_only_piece(piece, end, std::min(next, piece.sums->block_at(end - 1).end()));
}

}  // namespace headrace::device
