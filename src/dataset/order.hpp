// Which record a rank gets at each position of an epoch. docs/formats.md specifies the order, and
// saved states depend on it, so it must not change.
//
// Each rank gets an equal share of the records, and a position is an index into that share. A block
// is a run of consecutive records that are read together. A window is a range of positions, filled
// from many blocks, whose records are permuted as they are delivered.
#pragma once

#include <cstdint>

#include "device/permutation.hpp"
#include "util/arithmetic.hpp"

namespace headrace::dataset {

/// How the blocks of a window are chosen. Saved states hold these numbers.
enum class Shuffle : std::uint8_t {
  none = 0,
  random_blocks = 1,  ///< From anywhere in the data. Only a saved state selects it.
  stratified = 2,     ///< One from each of many stretches of the data, called strata.
};

/// The default limit on a block's size. Larger blocks would hardly make a drive faster.
inline constexpr std::uint64_t default_block_bytes = 320'000;
inline constexpr std::uint64_t default_window_bytes = 256 * MiB;

/// Everything that determines the order, apart from the epoch.
struct OrderConfig {
  std::uint64_t records = 0;
  std::uint64_t rank = 0;
  std::uint64_t world_size = 1;
  Shuffle shuffle = Shuffle::none;
  std::uint64_t seed = 0;
  std::uint64_t block = 1;   ///< The records in an average block, rounded up. At least 1.
  std::uint64_t window = 1;  ///< The most records in a window. At least 1.
};

/// `config.block`, shortened if the dataset is too small to have many blocks. Unless the user chose
/// the block size (`is_chosen`), it is also shortened until a window has 1,200 strata.
std::uint64_t shortened_block(const OrderConfig& config, bool is_chosen);

/// The two orders of one rank in one epoch. The read order keeps blocks together. The delivery
/// order permutes each window of the read order.
class Order {
 public:
  /// Consecutive records of the dataset.
  struct Run {
    std::uint64_t first = 0;
    std::uint64_t count = 0;
  };

  Order(const OrderConfig& config, std::uint64_t epoch);

  /// The number of records in each rank's share.
  std::uint64_t size() const { return windows_.size; }
  const device::WindowShuffle& windows() const { return windows_; }

  /// The run of records that is read from `position` on. It may extend past the rank's share.
  Run read_at(std::uint64_t position) const;
  /// `position` rounded down or up to a window boundary. Delivering any position needs its whole
  /// window to have been read.
  std::uint64_t window_begin(std::uint64_t position) const;
  std::uint64_t window_end(std::uint64_t position) const;

 private:
  Run random_block_at(std::uint64_t position) const;
  Run stratified_block_at(std::uint64_t position) const;

  const OrderConfig config_;
  device::WindowShuffle windows_;
  std::uint64_t strata_ = 1;
  std::uint64_t blocks_key_ = 0;
  std::uint64_t rotation_ = 0;  // the record at which the first block begins
};

}  // namespace headrace::dataset
