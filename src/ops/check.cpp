#include "check.hpp"

#include "fail.hpp"

namespace headrace {

Check::Check(const Shard& shard, std::size_t entry, std::string_view tensor)
    : BlockSums(shard.entries[entry].extent, shard.checksums->block_size),
      shard_(shard),
      entry_(shard.entries[entry]),
      tensor_(tensor) {}

void Check::append(std::vector<Piece>& out, std::span<Piece> pieces) {
  std::uint64_t reached = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    Piece& piece = pieces[i];
    piece.sums = this;
    if (const auto filler = filler_before(piece, reached)) out.push_back(*filler);
    out.push_back(piece);
    const std::uint64_t next = i + 1 < pieces.size() ? pieces[i + 1].begin() : entry_.extent.end();
    if (const auto filler = filler_after(piece, next)) out.push_back(*filler);
    reached = out.back().end();
  }
}

void Check::on_block(std::uint64_t number, std::uint32_t crc) {
  if (crc == shard_.checksums->sums[entry_.first_sum + number]) return;
  const Extent block = block_at(entry_.extent.offset + number * shard_.checksums->block_size);
  fail(ErrorKind::checksum,
       "{}: tensor {} is damaged: the {} bytes at offset {} do not match their checksum; restore "
       "the file from a copy",
       shard_.name(), quote(tensor_), block.size, block.offset);
}

}  // namespace headrace
