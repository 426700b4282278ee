#include "dataset/order.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "util/arithmetic.hpp"

namespace headrace::dataset {
namespace {

// The index at which block `number` begins, in a window of `records` that has `blocks` blocks.
// Blocks grow by a tenth from the first to the last, and so do their strata. Equal strata could
// line up with shards that are each sorted by class, and give a window only one class.
std::uint64_t block_begin(std::uint64_t records, std::uint64_t blocks, std::uint64_t number) {
  return static_cast<std::uint64_t>(Wide{records} * number * (19 * blocks + number) /
                                    (Wide{20} * blocks * blocks));
}

// The number of the block that holds `index`. Solving `block_begin` gives it within a step or two.
std::uint64_t block_holding(std::uint64_t records, std::uint64_t blocks, std::uint64_t index) {
  const double share = static_cast<double>(index) / static_cast<double>(records);
  const double estimate = static_cast<double>(blocks) * (std::sqrt(361 + 80 * share) - 19) / 2;
  std::uint64_t number = std::min(static_cast<std::uint64_t>(estimate), blocks - 1);
  while (block_begin(records, blocks, number) > index) --number;
  while (block_begin(records, blocks, number + 1) <= index) ++number;
  return number;
}

}  // namespace

std::uint64_t block_records(const OrderConfig& config, std::uint64_t record_bytes, bool is_remote,
                            std::optional<std::uint64_t> chosen_bytes) {
  constexpr std::uint64_t min_blocks = 1024;
  std::uint64_t block = config.records / min_blocks;
  if (chosen_bytes) {
    block = std::min(block, *chosen_bytes / record_bytes);
  } else if (config.world_size > 1 || config.window < config.records) {
    // A drive reads a whole page for any record. A small window needs as many blocks as a large
    // one.
    const std::uint64_t bytes = is_remote ? 16 * KiB : 4 * KiB;
    const std::uint64_t window = std::min(config.window, config.records / config.world_size);
    block = std::min({block, bytes / record_bytes, window / (default_window_bytes / bytes)});
  }
  return std::max<std::uint64_t>(1, block);
}

// A short block stays last.
RecordRun in_random_block(std::uint64_t index, std::uint64_t records, std::uint64_t block,
                          std::uint64_t key) {
  const std::uint64_t whole = records / block;
  if (index / block >= whole) return {index, records - index};
  return {device::permuted(index / block, whole, key) * block + index % block,
          block - index % block};
}

Order::Order(const OrderConfig& config, std::uint64_t epoch, std::shared_ptr<const RecordMap> map)
    : config_(config), map_(std::move(map)), windows_{config.records / config.world_size} {
  if (config.shuffle == Shuffle::none || config.records == 0) return;
  key_ = device::draw(device::draw(config.seed, 0), epoch);
  blocks_key_ = device::draw(key_, 0);
  rotation_ = device::draw(key_, 1) % config.records;
  windows_.window = std::clamp<std::uint64_t>(size(), 1, config.window);
  windows_.key = device::draw(key_, 2 + config.rank);
  // A single window that holds every record is a full permutation, so it needs no strata.
  if (windows_.window < config.records) strata_ = (windows_.window - 1) / config.block + 1;
}

Order Order::for_rank(std::uint64_t rank) const {
  Order other = *this;
  other.config_.rank = rank;
  other.windows_.key = device::draw(key_, 2 + rank);
  return other;
}

RecordRun Order::read_at(std::uint64_t position) const {
  const RecordRun run = unmapped_at(position);
  if (!map_) return run;
  const RecordRun mapped = map_->find(run.first);
  return {mapped.first, std::min(mapped.count, run.count)};
}

// The cycles are walked side by side and with no branch, so that the CPU overlaps them.
std::vector<std::uint64_t> Order::records_at(std::uint64_t position, std::size_t count) const {
  const std::uint64_t size = config_.records;
  std::vector<std::uint64_t> records(count);
  std::iota(records.begin(), records.end(), config_.rank * this->size() + position);
  std::vector<std::size_t> walking(count);
  std::iota(walking.begin(), walking.end(), std::size_t{0});
  for (const device::Feistel network(size, blocks_key_); !walking.empty();) {
    for (const std::size_t i : walking) records[i] = network(records[i]);
    std::size_t kept = 0;
    for (const std::size_t i : walking) {
      walking[kept] = i;
      kept += records[i] >= size ? 1U : 0U;
    }
    walking.resize(kept);
  }
  for (std::uint64_t& record : records) {
    record += rotation_ - (record + rotation_ >= size ? size : 0);
    if (map_) record = map_->find(record).first;
  }
  return records;
}

RecordRun Order::unmapped_at(std::uint64_t position) const {
  const std::uint64_t at = config_.rank * size() + position;
  RecordRun block{at, config_.records - at};
  if (config_.shuffle == Shuffle::none) return block;
  // Random blocks of one record are a true permutation, on which strata cannot improve.
  if (config_.shuffle == Shuffle::random_blocks || config_.block == 1) {
    block = in_random_block(at, config_.records, config_.block, blocks_key_);
  } else if (config_.rank < config_.world_size) {
    block = stratified_block_at(position);
  }
  // The rotation gives each block other records in each epoch.
  const std::uint64_t first = (block.first + rotation_) % config_.records;
  return {first, std::min(block.count, config_.records - first)};
}

// Training suffers when a class is absent from a whole window. So a window takes its block from the
// same place in every stratum, which spaces the blocks evenly: no class that is as long as a
// stratum can fall between two of them. Each rank has its own part of a stratum, which spaces the
// blocks of all ranks evenly too. A short last window has shorter blocks rather than fewer.
RecordRun Order::stratified_block_at(std::uint64_t position) const {
  const std::uint64_t window = windows_.window;
  const std::uint64_t full_windows = size() / window;
  const std::uint64_t last_window = size() % window;
  const bool is_full = position / window < full_windows;
  const std::uint64_t stratum =
      block_holding(is_full ? window : last_window, strata_, position % window);
  const auto block_in = [&](std::uint64_t records) {
    const std::uint64_t begin = block_begin(records, strata_, stratum);
    return RecordRun{begin, block_begin(records, strata_, stratum + 1) - begin};
  };
  const RecordRun full = block_in(window);
  const RecordRun last = block_in(last_window);
  const std::uint64_t part_begin = config_.world_size * (full_windows * full.first + last.first) +
                                   config_.rank * (full_windows * full.count + last.count);

  // A place counts the full blocks that come earlier in the rank's part.
  const std::uint64_t last_place = device::draw(blocks_key_, 1) % (full_windows + 1);
  const std::uint64_t place =
      is_full ? device::permuted(position / window, full_windows, device::draw(blocks_key_, 0))
              : last_place;
  const std::uint64_t begin =
      part_begin + place * full.count + (is_full && place >= last_place ? last.count : 0);
  const RecordRun block = is_full ? full : last;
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
