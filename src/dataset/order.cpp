#include "dataset/order.hpp"

#include <algorithm>
#include <numeric>

#include "util/arithmetic.hpp"

namespace headrace::dataset {
namespace {

// The product of two counts of records may pass 64 bits.
__extension__ using Wide = unsigned __int128;

// The index at which block `number` begins, in a window of `records` that has `blocks` blocks.
// Blocks grow by a tenth from the first to the last, and so do their strata. Equal strata could
// line up with shards that are each sorted by class, and give a window only one class.
std::uint64_t block_begin(std::uint64_t records, std::uint64_t blocks, std::uint64_t number) {
  return static_cast<std::uint64_t>(Wide{records} * number * (19 * blocks + number) /
                                    (Wide{20} * blocks * blocks));
}

// The number of the block that holds `index`.
std::uint64_t block_holding(std::uint64_t records, std::uint64_t blocks, std::uint64_t index) {
  std::uint64_t low = 0;
  for (std::uint64_t high = blocks; high - low > 1;) {
    const std::uint64_t middle = std::midpoint(low, high);
    (block_begin(records, blocks, middle) <= index ? low : high) = middle;
  }
  return low;
}

}  // namespace

std::uint64_t shortened_block(const OrderConfig& config, bool is_chosen) {
  constexpr std::uint64_t min_blocks = 1024;
  constexpr std::uint64_t min_strata = 1200;  // enough for 1,000 classes of unequal size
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
  // Random blocks of one record are a true permutation, on which strata cannot improve.
  const bool has_strata = config_.shuffle == Shuffle::stratified && config_.block > 1;
  const Run block = has_strata ? stratified_block_at(position) : random_block_at(position);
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

// Training suffers when a class is absent from a whole window. So a window takes its block from the
// same place in every stratum, which spaces the blocks evenly: no class that is as long as a
// stratum can fall between two of them. Each rank has its own part of a stratum, which spaces the
// blocks of all ranks evenly too. A short last window has shorter blocks rather than fewer.
Order::Run Order::stratified_block_at(std::uint64_t position) const {
  const std::uint64_t window = windows_.window;
  const std::uint64_t full_windows = size() / window;
  const std::uint64_t last_window = size() % window;
  const bool is_full = position / window < full_windows;
  const std::uint64_t stratum =
      block_holding(is_full ? window : last_window, strata_, position % window);
  const auto block_in = [&](std::uint64_t records) {
    const std::uint64_t begin = block_begin(records, strata_, stratum);
    return Run{begin, block_begin(records, strata_, stratum + 1) - begin};
  };
  const Run full = block_in(window);
  const Run last = block_in(last_window);
  const std::uint64_t part_begin = config_.world_size * (full_windows * full.first + last.first) +
                                   config_.rank * (full_windows * full.count + last.count);

  // A place counts the full blocks that come earlier in the rank's part.
  const std::uint64_t last_place = device::draw(blocks_key_, 1) % (full_windows + 1);
  const std::uint64_t place =
      is_full ? device::permuted(position / window, full_windows, device::draw(blocks_key_, 0))
              : last_place;
  const std::uint64_t begin =
      part_begin + place * full.count + (is_full && place >= last_place ? last.count : 0);
  const Run block = is_full ? full : last;
  const std::uint64_t within = position % window - block.first;
  return {begin + within, block.count - within};
}

std::uint64_t Order::window_begin(std::uint64_t position) const {
  return position >= size() ? size() : align_down(position, windows_.window);
}

std::uint64_t Order::window_end(std::uint64_t position) const {
  return std::min(size(), align_up(position, windows_.window));
}

}  // namespace headrace::dataset
