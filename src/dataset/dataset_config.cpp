#include "dataset/dataset_config.hpp"

#include <algorithm>

#include "util/error.hpp"

namespace headrace::dataset {
namespace {

// In order, only the drives whose shards lie within the budget are busy.
std::uint64_t default_budget(const Catalog& catalog, const DatasetOptions& options) {
  const std::uint64_t drives = options.shuffle ? 1 : catalog.drives();
  return std::clamp(drives * 160 * MiB, 512 * MiB, 2048 * MiB);
}

DatasetOptions checked(DatasetOptions options, std::uint64_t batch) {
  if (batch == 0) fail(ErrorKind::argument, "batch_size must be at least 1");
  if (options.world_size) check_rank(options.rank.value_or(0), *options.world_size);
  const std::uint64_t largest = options.largest_batch.value_or(batch);
  if (largest < batch)
    fail(ErrorKind::argument, "the range of batch sizes, {} to {}, is empty", batch, largest);
  return options;
}

std::uint64_t epoch_records(const Catalog& catalog, std::span<const MixedSource> mixture) {
  std::uint64_t records = mixture.empty() ? catalog.records() : 0;
  for (const MixedSource& source : mixture) records += source.taken;
  return records;
}

}  // namespace

void check_rank(std::uint64_t rank, std::uint64_t world_size) {
  if (rank >= world_size)
    fail(ErrorKind::argument, "rank {} must be less than world_size {}", rank, world_size);
}

DatasetConfig::DatasetConfig(const Source& shards, std::uint64_t batch_size,
                             DatasetOptions given_options)
    : options(checked(std::move(given_options), batch_size)),
      batch(batch_size),
      largest_batch(options.largest_batch.value_or(batch)),
      device(options.device ? *options.device : DeviceId::current_gpu()),
      engine(engine::engine_or_shared(options.engine)),
      catalog(shards, options, Runtime::of(engine)),
      mixture(mix_sources(catalog.source_bounds(), options.weights)),
      records(epoch_records(catalog, mixture)) {}

std::uint64_t DatasetConfig::ring_capacity(const Order& order) const {
  const std::uint64_t window = order.windows().window;
  const std::uint64_t bytes = catalog.record_bytes();
  const std::uint64_t largest = std::clamp<std::uint64_t>(order.size(), 1, largest_batch);
  // A batch may begin at the last position of a window.
  const std::uint64_t min_records = std::min(order.size(), align_up(largest - 1, window) + window);
  const auto budget = options.memory_budget;
  const std::uint64_t affordable =
      budget ? *budget / bytes
             : std::max(default_budget(catalog, options) / bytes, min_records + min_records / 2);
  if (affordable >= order.size()) return order.size();
  if (affordable < min_records) {
    fail(ErrorKind::argument,
         "memory_budget must be at least {} bytes for such batches{}; it is {}",
         min_records * bytes, window > 1 ? ", unless shuffle_window_bytes is lowered" : "",
         budget.value_or(0));
  }
  return align_down(affordable, window);
}

}  // namespace headrace::dataset
