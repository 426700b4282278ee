// Which record a rank gets at each position of an epoch. docs/formats.md specifies the order, and
// saved states depend on it, so it must not change.
//
// Each rank gets an equal share of the records, and a position is an index into that share. A block
// is a run of consecutive records that are read together. A window is a range of positions, filled
// from many blocks, whose records are permuted as they are delivered.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "device/permutation.hpp"
#include "util/arithmetic.hpp"

namespace headrace::dataset {

/// How the blocks of a window are chosen. Saved states hold these numbers.
enum class Shuffle : std::uint8_t {
  none = 0,
  random_blocks = 1,  ///< From anywhere in the data. Only a loaded state selects it.
  stratified = 2,     ///< One from each of many stretches of the data, called strata.
};

/// The product of two counts of records may pass 64 bits.
__extension__ using Wide = unsigned __int128;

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

/// The records in a block, for a config that is complete but for that. `chosen_bytes` is the user's
/// size of a block, if any.
std::uint64_t block_records(const OrderConfig& config, std::uint64_t record_bytes, bool is_remote,
                            std::optional<std::uint64_t> chosen_bytes);

/// Consecutive records.
struct RecordRun {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
};

/// The rest of the block that comes to `index` when the whole blocks of `records` are permuted.
RecordRun in_random_block(std::uint64_t index, std::uint64_t records, std::uint64_t block,
                          std::uint64_t key);

/// A list of the dataset's records, which an Order can shuffle in place of all of them.
class RecordMap {
 public:
  virtual ~RecordMap() = default;
  /// The records from this index of the list on, as far as they are consecutive in both.
  virtual RecordRun find(std::uint64_t index) const = 0;
};

/// The two orders of one rank in one epoch. The read order keeps blocks together. The delivery
/// order permutes each window of the read order.
class Order {
 public:
  /// With a `map`, `config.records` is the size of its list.
  Order(const OrderConfig& config, std::uint64_t epoch,
        std::shared_ptr<const RecordMap> map = nullptr);

  const OrderConfig& config() const { return config_; }
  /// Another rank's order. The rank after the last has the records that no share includes.
  Order for_rank(std::uint64_t rank) const;
  /// The number of records in each rank's share.
  std::uint64_t size() const { return windows_.size; }
  const device::WindowShuffle& windows() const { return windows_; }
  /// Whether every run is a single record.
  bool is_scattered() const { return config_.shuffle != Shuffle::none && config_.block == 1; }

  /// The run of records that is read from `position` on. It may extend past the rank's share.
  RecordRun read_at(std::uint64_t position) const;
  /// For an order that `is_scattered`: the record of each of `count` positions. That is several
  /// times faster than `read_at` for each.
  std::vector<std::uint64_t> records_at(std::uint64_t position, std::size_t count) const;
  /// `position` rounded down or up to a window boundary. Delivering any position needs its whole
  /// window to have been read.
  std::uint64_t window_begin(std::uint64_t position) const;
  std::uint64_t window_end(std::uint64_t position) const;

 private:
  RecordRun unmapped_at(std::uint64_t position) const;
  RecordRun stratified_block_at(std::uint64_t position) const;

  OrderConfig config_;
  std::shared_ptr<const RecordMap> map_;
  device::WindowShuffle windows_;
  std::uint64_t strata_ = 1;
  std::uint64_t key_ = 0;
  std::uint64_t blocks_key_ = 0;
  std::uint64_t rotation_ = 0;  // the record at which the first block begins
};

}  // namespace headrace::dataset
