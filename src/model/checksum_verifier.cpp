#include "model/checksum_verifier.hpp"

#include "util/error.hpp"

namespace headrace::model {

ChecksumVerifier::ChecksumVerifier(const Shard& shard, std::size_t entry, std::string_view tensor)
    : device::BlockSums(shard.entries[entry].extent, shard.checksums->block_size),
      shard_(shard),
      entry_(shard.entries[entry]),
      tensor_(tensor) {}

void ChecksumVerifier::append(std::vector<device::Piece>& out, std::span<device::Piece> pieces) {
  std::uint64_t reached = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    device::Piece& piece = pieces[i];
    piece.sums = this;
    if (const auto rest = device::checksum_prefix(piece, reached)) out.push_back(*rest);
    out.push_back(piece);
    const std::uint64_t next = i + 1 < pieces.size() ? pieces[i + 1].begin() : entry_.extent.end();
    if (const auto rest = device::checksum_suffix(piece, next)) out.push_back(*rest);
    reached = out.back().end();
  }
}

void ChecksumVerifier::on_block(std::uint64_t number, std::uint32_t crc) {
  if (crc == shard_.checksums->sums[entry_.first_sum + number]) return;
  const Extent block = block_at(entry_.extent.offset + number * shard_.checksums->block_size);
  fail(ErrorKind::checksum,
       "{}: tensor {} is damaged: the {} bytes at offset {} do not match their checksum; restore "
       "the file from a copy",
       shard_.name(), quote(tensor_), block.size, block.offset);
}

}  // namespace headrace::model
