#include "dataset/order.hpp"

#include <algorithm>

#include "util/arithmetic.hpp"

namespace headrace::dataset {
namespace {

// The product of two counts of records may pass 64 bits.
__extension__ using Wide = unsigned __int128;

// The start of slice `number`, when `total` is cut into `slices` whose sizes differ by at most 1.
std::uint64_t slice_begin(std::uint64_t total, std::uint64_t slices, std::uint64_t number) {
  return static_cast<std::uint64_t>(Wide{total} * number / slices);
}

// The number of the slice that holds `index`.
std::uint64_t slice_holding(std::uint64_t total, std::uint64_t slices, std::uint64_t index) {
  return static_cast<std::uint64_t>((Wide{index + 1} * slices - 1) / total);
}

}  // namespace

std::uint64_t shortened_block(const OrderConfig& config, bool is_chosen) {
  constexpr std::uint64_t min_blocks = 1024;
  constexpr std::uint64_t min_strata = 400;
  std::uint64_t block = std::min(config.block, config.records / min_blocks);
  if (!is_chosen && config.shuffle == Shuffle::stratified) {
    const std::uint64_t window = std::min(config.window, config.records / config.world_size);
    block = std::min(block, window / min_strata);
  }
  return std::max<std::uint64_t>(1, block);
}

Order::Order(const OrderConfig& config, std::uint64_t epoch)
    : config_(config), windows_{config.records / config.world_size} {
  if (config.shuffle == Shuffle::none || config.records == 0) return;
  const std::uint64_t key = device::draw(device::draw(config.seed, 0), epoch);
  blocks_key_ = device::draw(key, 0);
  rotation_ = device::draw(key, 1) % config.records;
  windows_.window = std::clamp<std::uint64_t>(size(), 1, config.window);
  windows_.key = device::draw(key, 2 + config.rank);
  // A single window that holds every record is a full permutation, so it needs no strata.
  if (windows_.window < config.records) strata_ = (windows_.window - 1) / config.block + 1;
}

Order::Run Order::read_at(std::uint64_t position) const {
  if (config_.shuffle == Shuffle::none) {
    const std::uint64_t first = config_.rank * size() + position;
    return {first, config_.records - first};
  }
  const Run block = config_.shuffle == Shuffle::stratified ? stratified_block_at(position)
                                                           : random_block_at(position);
  const std::uint64_t first = (block.first + rotation_) % config_.records;
  return {first, std::min(block.count, config_.records - first)};
}

// A short block stays last. The rotation gives it other records in each epoch.
Order::Run Order::random_block_at(std::uint64_t position) const {
  const std::uint64_t at = config_.rank * size() + position;
  const std::uint64_t block = config_.block;
  const std::uint64_t whole = config_.records / block;
  if (at / block >= whole) return {at, config_.records - at};
  return {device::permuted(at / block, whole, blocks_key_) * block + at % block,
          block - at % block};
}

// A stratum holds one block for each window of each rank. A short last window has shorter blocks
// rather than fewer, so the last batches of an epoch are mixed as well as the others.
Order::Run Order::stratified_block_at(std::uint64_t position) const {
  const std::uint64_t ranks = config_.world_size;
  const std::uint64_t window = windows_.window;
  const std::uint64_t full_windows = size() / window;
  const std::uint64_t last_window = size() % window;
  const bool is_full = position / window < full_windows;
  const std::uint64_t stratum =
      slice_holding(is_full ? window : last_window, strata_, position % window);
  const auto block_in = [&](std::uint64_t records) {
    const std::uint64_t begin = slice_begin(records, strata_, stratum);
    return Run{begin, slice_begin(records, strata_, stratum + 1) - begin};
  };
  const Run full = block_in(window);
  const Run last = block_in(last_window);
  const std::uint64_t stratum_begin = ranks * (full_windows * full.first + last.first);
  const std::uint64_t stratum_size = ranks * (full_windows * full.count + last.count);

  const std::uint64_t key = device::draw(blocks_key_, 2 * stratum);
  const std::uint64_t block_begin =
      is_full ? full.count * device::permuted(position / window * ranks + config_.rank,
                                              full_windows * ranks, key)
              : full.count * full_windows * ranks +
                    last.count * device::permuted(config_.rank, ranks, key);
  const Run block = is_full ? full : last;
  const std::uint64_t within = position % window - block.first;
  // Without this rotation the short blocks would be evenly spaced, and could line up with the
  // classes of shards that are each sorted by class.
  const std::uint64_t rotation = device::draw(blocks_key_, 2 * stratum + 1) % stratum_size;
  const std::uint64_t offset = (block_begin + within + rotation) % stratum_size;
  return {stratum_begin + offset, std::min(block.count - within, stratum_size - offset)};
}

std::uint64_t Order::window_begin(std::uint64_t position) const {
  return position >= size() ? size() : align_down(position, windows_.window);
}

std::uint64_t Order::window_end(std::uint64_t position) const {
  return std::min(size(), align_up(position, windows_.window));
}

}  // namespace headrace::dataset
