// A *column* is one stored tensor, or one tile of it, as reads of its rows see it.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "model/shard.hpp"

namespace headrace::table {

/// Which checksum blocks of a column have matched. A row is often far smaller than its block, so
/// only the first read from a block verifies it. Thread-safe.
class VerifiedBlocks {
 public:
  VerifiedBlocks(Extent tensor, std::uint64_t block_size)
      : begin_(tensor.offset), block_size_(block_size), flags_(tensor.size / block_size + 1) {}

  /// False for a range as long as a block, which costs little more to verify again.
  bool covers(Extent range) const {
    return range.size < block_size_ && flags_[number_of(range.offset)] &&
           flags_[number_of(range.end() - 1)];
  }
  void add(Extent range) {
    for (std::size_t i = number_of(range.offset); i <= number_of(range.end() - 1); ++i)
      flags_[i] = true;
  }

 private:
  std::size_t number_of(std::uint64_t offset) const { return (offset - begin_) / block_size_; }

  const std::uint64_t begin_;
  const std::uint64_t block_size_;
  std::vector<std::atomic<bool>> flags_;
};

/// Everything that it refers to must outlive the reads of its rows.
struct Column {
  storage::Store* store = nullptr;
  const model::Shard* shard = nullptr;  ///< May be null if there are no frames or checksums.
  std::size_t entry = 0;                ///< In the shard.
  VerifiedBlocks* verified = nullptr;   ///< Null verifies every read.
  /// The whole file, or nothing. Only the kernel may touch it.
  std::span<std::byte> mapping;

  const codec::Frames* frames() const { return shard != nullptr ? shard->frames.get() : nullptr; }
  bool needs_check(Extent range) const {
    return shard != nullptr && shard->needs_checks() &&
           (verified == nullptr || !verified->covers(range));
  }
};

/// Null if the entry has no checksum blocks, or is on a server, where each download is verified.
inline std::unique_ptr<VerifiedBlocks> make_verified_blocks(const model::Shard& shard,
                                                            std::size_t entry) {
  if (!shard.needs_checks() || shard.store->remote() != nullptr) return nullptr;
  return std::make_unique<VerifiedBlocks>(shard.entries[entry].extent, shard.checksums->block_size);
}

}  // namespace headrace::table
