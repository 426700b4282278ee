// Checksums that are worked out while the bytes are on their way.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "arithmetic.hpp"
#include "piece.hpp"

namespace headrace {

/// The CRC32C of each block of one stored tensor, from parts that come in any order. The blocks
/// start with the tensor, and the last may be short. Thread-safe.
class BlockSums {
 public:
  BlockSums(Extent tensor, std::uint64_t block_size) : tensor_(tensor), block_size_(block_size) {}
  BlockSums(const BlockSums&) = delete;
  BlockSums& operator=(const BlockSums&) = delete;
  virtual ~BlockSums() = default;

  /// The block that holds this offset of the file.
  Extent block_at(std::uint64_t offset) const;
  /// Takes a part of one block. Each byte comes once.
  void add(Extent part, std::uint32_t remainder);
  /// Throws if only a part of some block has come, which would leave that part unchecked.
  void check_settled() const;

 private:
  struct Partial {
    std::uint32_t remainder = 0;
    std::uint64_t size = 0;
  };

  /// Gets each whole block, from any thread. What it throws fails the transfer.
  virtual void on_block(std::uint64_t number, std::uint32_t crc) = 0;

  const Extent tensor_;
  const std::uint64_t block_size_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, Partial> partial_;  // by the block's offset
};

/// Bytes within one piece's span and one block, whose remainder a device works out.
struct Segment {
  static constexpr std::uint64_t longest = 64 * KiB;

  std::uint32_t piece = 0;  ///< Its index.
  std::uint32_t size = 0;
  std::uint64_t skip = 0;  ///< From where the piece begins in the file.
  std::uint32_t remainder = 0;
};

/// In order, for the pieces that have sums.
std::vector<Segment> segments_of(std::span<const Piece> pieces);

/// Pieces with no target, for the rest of the block in which `piece` begins, and of that in which
/// it ends. Those before it start no earlier than `reached`, and those after it stop at `next`.
std::optional<Piece> filler_before(const Piece& piece, std::uint64_t reached);
std::optional<Piece> filler_after(const Piece& piece, std::uint64_t next);

}  // namespace headrace
