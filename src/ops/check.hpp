#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "block_sums.hpp"
#include "shard.hpp"

namespace headrace {

/// Compares what is read of one entry of a shard with its checksums. The shard and the name must
/// outlive it.
class Check final : public BlockSums {
 public:
  Check(const Shard& shard, std::size_t entry, std::string_view tensor);

  /// Appends the entry's pieces so that they are checked, with fillers for the rest of their
  /// blocks.
  void append(std::vector<Piece>& out, std::span<Piece> pieces);

 private:
  void on_block(std::uint64_t number, std::uint32_t crc) override;

  const Shard& shard_;
  const Shard::Entry& entry_;
  const std::string_view tensor_;
};

}  // namespace headrace
