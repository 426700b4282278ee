#pragma once

#include "catalog.hpp"
#include "order.hpp"
#include "system.hpp"

namespace headrace {

/// Throws unless the rank is less than the world size.
void check_rank(std::uint64_t rank, std::uint64_t world_size);

/// What every pass over a dataset shares.
struct Course {
  /// Throws where the arguments do not fit each other or the shards.
  Course(const Source& shards, std::uint64_t its_batch, DatasetOptions its_options);

  /// The records that a ring holds for this order: a whole number of windows, or else all of the
  /// rank's part. Throws if the memory budget is too small.
  std::uint64_t ring_capacity(const Order& order) const;

  bool fits_page_cache() const { return catalog.file_bytes() <= available_host_memory() / 2; }

  const DatasetOptions options;
  const std::uint64_t batch;
  const std::uint64_t largest_batch;
  const DeviceId device;
  const Engine engine;
  const Catalog catalog;
};

}  // namespace headrace
