#include "course.hpp"

#include <algorithm>

#include "fail.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t usual_budget = 512 * MiB;

DatasetOptions checked(DatasetOptions options, std::uint64_t batch) {
  if (batch == 0) fail(ErrorKind::argument, "batch_size must be at least 1");
  if (options.world_size) check_rank(options.rank.value_or(0), *options.world_size);
  const std::uint64_t largest = options.largest_batch.value_or(batch);
  if (largest < batch)
    fail(ErrorKind::argument, "the range of batch sizes, {} to {}, is empty", batch, largest);
  return options;
}

}  // namespace

void check_rank(std::uint64_t rank, std::uint64_t world_size) {
  if (rank >= world_size)
    fail(ErrorKind::argument, "rank {} must be less than world_size {}", rank, world_size);
}

Course::Course(const Source& shards, std::uint64_t its_batch, DatasetOptions its_options)
    : options(checked(std::move(its_options), its_batch)),
      batch(its_batch),
      largest_batch(options.largest_batch.value_or(batch)),
      device(options.device ? *options.device : DeviceId::current_gpu()),
      engine(engine_or_shared(options.engine)),
      catalog(shards, options, Runtime::of(engine)) {}

std::uint64_t Course::ring_capacity(const Order& order) const {
  const std::uint64_t window = order.windows().window;
  const std::uint64_t bytes = catalog.record_bytes();
  const std::uint64_t largest = std::clamp<std::uint64_t>(order.size(), 1, largest_batch);
  // A batch may begin at the last position of a window.
  const std::uint64_t least = std::min(order.size(), align_up(largest - 1, window) + window);
  const auto budget = options.memory_budget;
  const std::uint64_t affordable =
      budget ? *budget / bytes : std::max(usual_budget / bytes, least + least / 2);
  if (affordable >= order.size()) return order.size();
  if (affordable < least) {
    fail(ErrorKind::argument,
         "memory_budget must be at least {} bytes for such batches{}; it is {}", least * bytes,
         window > 1 ? ", unless shuffle_window_bytes is lowered" : "", budget.value_or(0));
  }
  return align_down(affordable, window);
}

}  // namespace headrace
