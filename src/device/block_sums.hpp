// Checksums that are computed while the bytes move. A *block* is the range that one stored checksum
// covers. util/crc32c.hpp defines *remainder*.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "device/piece.hpp"
#include "util/arithmetic.hpp"

namespace headrace::device {

/// Assembles the CRC32C of each block of one stored tensor from ranges that arrive in any order.
/// The blocks start with the tensor, and the last may be short. Thread-safe.
class BlockSums {
 public:
  BlockSums(Extent tensor, std::uint64_t block_size) : tensor_(tensor), block_size_(block_size) {}
  BlockSums(const BlockSums&) = delete;
  BlockSums& operator=(const BlockSums&) = delete;
  virtual ~BlockSums() = default;

  /// The block that holds this offset of the file.
  Extent block_at(std::uint64_t offset) const;
  /// Adds the remainder of a range within one block. Each byte must be added exactly once.
  void add(Extent range, std::uint32_t remainder);
  /// Throws if some block has arrived only partly, since its bytes would go unchecked.
  void check_complete() const;

 private:
  struct Partial {
    std::uint32_t remainder = 0;
    std::uint64_t size = 0;
  };

  /// Receives each completed block, on any thread. An exception fails the transfer.
  virtual void on_block(std::uint64_t number, std::uint32_t crc) = 0;

  const Extent tensor_;
  const std::uint64_t block_size_;
  mutable std::mutex mutex_;
  std::map<std::uint64_t, Partial> partial_;  // by the block's offset
};

/// A range within one piece and one block, whose remainder a device computes.
struct Segment {
  static constexpr std::uint64_t longest = 64 * KiB;

  std::uint32_t piece = 0;  ///< The piece's index in the CopyList.
  std::uint32_t size = 0;
  std::uint64_t skip = 0;  ///< The range's offset from the piece's begin.
  std::uint32_t remainder = 0;
};

/// The segments of the pieces that have checksums, in order.
std::vector<Segment> segments_of(std::span<const Piece> pieces);

/// Passes the computed segments of the pieces to their checksums, which may throw.
void add_to_checksums(std::span<const Piece> pieces, std::span<const Segment> segments);

/// Checksum-only pieces that complete the first and the last block of `piece`. The prefix starts no
/// earlier than `reached`, and the suffix ends no later than `next`. Unset if empty.
std::optional<Piece> checksum_prefix(const Piece& piece, std::uint64_t reached);
std::optional<Piece> checksum_suffix(const Piece& piece, std::uint64_t next);

}  // namespace headrace::device
