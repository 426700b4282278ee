// Verifying the bytes of a stored tensor against its checksums, while they are being read.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "device/block_sums.hpp"
#include "model/shard.hpp"

namespace headrace::model {

/// Verifies one entry of a shard, and fails the transfer at the first block that does not match.
/// The shard must have checksums. It and the tensor's name must outlive this.
class ChecksumVerifier final : public device::BlockSums {
 public:
  ChecksumVerifier(const Shard& shard, std::size_t entry, std::string_view tensor);

  /// Appends pieces of the entry, which are in file order, to `out` so that they are verified. It
  /// adds checksum-only pieces for the rest of the blocks that they touch.
  void append(std::vector<device::Piece>& out, std::span<device::Piece> pieces);

 private:
  void on_block(std::uint64_t number, std::uint32_t crc) override;

  const Shard& shard_;
  const Shard::Entry& entry_;
  const std::string_view tensor_;
};

}  // namespace headrace::model
