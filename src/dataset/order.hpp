// Which record a rank gets at each position of an epoch. docs/formats.md specifies it.
#pragma once

#include <cstdint>

#include "headrace/dataset.hpp"
#include "permutation.hpp"

namespace headrace {

/// Records are read in one order, which keeps blocks together, and delivered in another, which
/// mixes each window of the first. Positions count through the rank's part in both.
class Order {
 public:
  /// Neighbouring records of the dataset.
  struct Run {
    std::uint64_t first = 0;
    std::uint64_t count = 0;
  };

  Order(std::uint64_t records, std::uint64_t record_bytes, const DatasetOptions& options,
        std::uint64_t epoch);

  /// The records of each rank.
  std::uint64_t size() const { return windows_.size; }
  std::uint64_t block() const { return block_; }
  const WindowShuffle& windows() const { return windows_; }

  /// What is read from that position on. It may pass the end of the part.
  Run read_at(std::uint64_t position) const;
  /// The positions that must be read to deliver those from `position` on, or those before it.
  std::uint64_t window_begin(std::uint64_t position) const;
  std::uint64_t window_end(std::uint64_t position) const;

 private:
  const std::uint64_t records_;
  const bool shuffles_;
  WindowShuffle windows_;
  std::uint64_t part_begin_ = 0;
  std::uint64_t block_ = 1;
  std::uint64_t blocks_key_ = 0;
  std::uint64_t turn_ = 0;  // the record at which the first block begins
};

}  // namespace headrace
