// Which bytes of each shard one rank reads in one pass.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "dataset/catalog.hpp"
#include "dataset/order.hpp"

namespace headrace::dataset {

/// Tells the SecondRead of a shard what to expect, so that a rank does not download the records of
/// the others. The catalog must outlive this. Thread-safe.
class RankShare : public std::enable_shared_from_this<RankShare> {
 public:
  /// The pass reads from position `first` on.
  RankShare(const Catalog& catalog, Order order, std::uint64_t first);

  /// Call it with each shard that the pass opens.
  void announce(std::size_t shard, const RecordFile& file);

 private:
  void find_records();
  /// `offsets` are those of the shard's columns.
  std::vector<Extent> extents_in(std::size_t shard, std::span<const std::uint64_t> offsets);

  const Catalog& catalog_;
  const Order order_;
  const std::uint64_t first_;
  const std::uint64_t unit_;  // the number of records for each flag of `is_own_`
  std::mutex mutex_;          // guards what follows
  std::vector<bool> is_announced_;
  std::vector<bool> is_own_;  // empty until it is needed
};

}  // namespace headrace::dataset
