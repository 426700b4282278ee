#include "order.hpp"

#include <algorithm>

#include "arithmetic.hpp"

namespace headrace {
namespace {

// A small dataset gets smaller blocks, so that ranks and windows still draw from all over it.
constexpr std::uint64_t least_blocks = 1024;

}  // namespace

Order::Order(std::uint64_t records, std::uint64_t record_bytes, const DatasetOptions& options,
             std::uint64_t epoch)
    : records_(records),
      shuffles_(options.shuffle && records > 0),
      windows_{records / options.world_size},
      part_begin_(options.rank * size()) {
  if (!shuffles_) return;
  const std::uint64_t key = draw(draw(options.seed, 0), epoch);
  block_ = std::max<std::uint64_t>(
      1, std::min(options.shuffle_block_bytes / record_bytes, records / least_blocks));
  blocks_key_ = draw(key, 0);
  turn_ = draw(key, 1) % records;
  windows_.window =
      std::max<std::uint64_t>(1, std::min(options.shuffle_window_bytes / record_bytes, size()));
  windows_.key = draw(key, 2 + options.rank);
}

Order::Run Order::read_at(std::uint64_t position) const {
  std::uint64_t at = part_begin_ + position;
  if (!shuffles_) return {at, records_ - at};
  // A short block stays last. The turn gives it other records in each epoch.
  const std::uint64_t whole = records_ / block_;
  const std::uint64_t count = std::min(block_ - at % block_, records_ - at);
  if (at / block_ < whole) at = permuted(at / block_, whole, blocks_key_) * block_ + at % block_;
  const std::uint64_t first = (at + turn_) % records_;
  return {first, std::min(count, records_ - first)};
}

std::uint64_t Order::window_begin(std::uint64_t position) const {
  return position >= size() ? size() : align_down(position, windows_.window);
}

std::uint64_t Order::window_end(std::uint64_t position) const {
  return std::min(size(), align_up(position, windows_.window));
}

}  // namespace headrace
