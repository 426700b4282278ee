#pragma once

#include "catalog.hpp"
#include "order.hpp"
#include "system.hpp"

namespace headrace {

/// What every pass over a dataset shares.
struct Course {
  /// Throws where the arguments do not fit each other or the shards.
  Course(const Source& shards, std::uint64_t its_batch, DatasetOptions its_options);

  Order order(std::uint64_t epoch) const {
    return {catalog.records(), catalog.record_bytes(), options, epoch};
  }

  bool fits_page_cache() const { return catalog.file_bytes() <= available_host_memory() / 2; }

  const DatasetOptions options;
  const std::uint64_t batch;
  const std::uint64_t largest_batch;
  const DeviceId device;
  const Engine engine;
  const Catalog catalog;
  const std::uint64_t capacity;  ///< Of a ring.
};

}  // namespace headrace
