// The arguments of a dataset, checked and resolved.
#pragma once

#include "dataset/catalog.hpp"
#include "dataset/record_maps.hpp"
#include "engine/cache_policy.hpp"

namespace headrace::dataset {

/// Throws unless the rank is less than the world size.
void check_rank(std::uint64_t rank, std::uint64_t world_size);

/// The immutable settings that every pass over a dataset shares.
struct DatasetConfig {
  /// Throws if the arguments contradict each other or the shards.
  DatasetConfig(const Source& shards, std::uint64_t batch_size, DatasetOptions given_options);

  /// How many records the Ring holds for `order`: a whole number of windows, or the rank's whole
  /// share. Throws if the memory budget is too small.
  std::uint64_t ring_capacity(const Order& order) const;

  bool fits_page_cache() const { return engine::fits_page_cache(catalog.file_bytes()); }

  const DatasetOptions options;
  const std::uint64_t batch;
  const std::uint64_t largest_batch;
  const DeviceId device;
  const Engine engine;
  const Catalog catalog;
  const std::vector<MixedSource> mixture;  ///< Empty if there are no weights.
  const std::uint64_t records;             ///< In an epoch of all ranks.
};

}  // namespace headrace::dataset
