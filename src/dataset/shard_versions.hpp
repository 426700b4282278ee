// Keeps a pass to one version of each shard, where the server's validators do not.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "dataset/catalog.hpp"
#include "dataset/order.hpp"
#include "storage/second_read.hpp"

namespace headrace::dataset {

/// Has a SecondRead for each remote shard, which lasts while the shard is closed and opened again.
/// It expects only this rank's records, so that no rank downloads those of the others. The catalog
/// and the order must outlive this, and this must outlive the files that it opens.
class ShardVersions {
 public:
  /// The pass reads from position `first` on.
  ShardVersions(const Catalog& catalog, const Order& order, std::uint64_t first);

  /// Catalog::open. Several threads may open different shards.
  std::unique_ptr<RecordFile> open(std::size_t shard);

 private:
  void find_share();
  /// `offsets` are those of the shard's columns.
  std::vector<Extent> share_of(std::size_t shard, std::span<const std::uint64_t> offsets);

  const Catalog& catalog_;
  const Order& order_;
  const std::uint64_t first_;
  const std::uint64_t unit_;  // the number of records for each flag of the share
  std::vector<std::shared_ptr<storage::SecondRead>> by_shard_;
  std::mutex mutex_;         // guards the next
  std::vector<bool> share_;  // empty until it is needed
};

}  // namespace headrace::dataset
