// Which record a rank gets at each position of an epoch. docs/formats.md specifies it.
#pragma once

#include <cstdint>

#include "permutation.hpp"

namespace headrace {

/// How the blocks of a window are chosen. Saved states hold these numbers.
enum class Shuffle : std::uint8_t {
  none = 0,
  random_blocks = 1,  ///< From anywhere in the data. Only a saved state selects it.
  stratified = 2,     ///< One from each of many equal stretches of the data, called strata.
};

/// The default shuffle reads blocks of up to this size. Blocks of whole records then still reach
/// 256 KiB, below which a drive slows down.
inline constexpr std::uint64_t default_block_bytes = 320'000;

/// All that the order depends on, except the epoch.
struct OrderConfig {
  std::uint64_t records = 0;
  std::uint64_t rank = 0;
  std::uint64_t world_size = 1;
  Shuffle shuffle = Shuffle::none;
  std::uint64_t seed = 0;
  std::uint64_t block = 1;   ///< The most records in a block. At least 1.
  std::uint64_t window = 1;  ///< The most records in a window. At least 1.
};

/// The config's block, shortened where the data is too small to have many of them. Unless the
/// caller chose the block, it is also shortened until a window has 400 strata.
std::uint64_t shortened_block(const OrderConfig& config, bool is_chosen);

/// Records are read in one order, which keeps blocks together, and delivered in another, which
/// mixes each window of the first. Positions count through the rank's part in both.
class Order {
 public:
  /// Neighbouring records of the dataset.
  struct Run {
    std::uint64_t first = 0;
    std::uint64_t count = 0;
  };

  Order(const OrderConfig& config, std::uint64_t epoch);

  /// The records of each rank.
  std::uint64_t size() const { return windows_.size; }
  const WindowShuffle& windows() const { return windows_; }

  /// What is read from that position on. It may pass the end of the part.
  Run read_at(std::uint64_t position) const;
  /// The positions that must be read to deliver those from `position` on, or those before it.
  std::uint64_t window_begin(std::uint64_t position) const;
  std::uint64_t window_end(std::uint64_t position) const;

 private:
  Run random_block_at(std::uint64_t position) const;
  Run stratified_block_at(std::uint64_t position) const;

  const OrderConfig config_;
  WindowShuffle windows_;
  std::uint64_t strata_ = 1;
  std::uint64_t blocks_key_ = 0;
  std::uint64_t rotation_ = 0;  // the record at which the first block begins
};

}  // namespace headrace
