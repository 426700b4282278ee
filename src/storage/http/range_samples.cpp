#include "storage/http/range_samples.hpp"

#include <algorithm>
#include <utility>

#include "util/arithmetic.hpp"

namespace headrace::storage::http {
namespace {

constexpr std::size_t sample_size = 256;
// All of a turn's requests then fit the default number of connections, and take one round trip.
constexpr std::size_t max_samples = 32;
constexpr std::uint64_t min_samples_in_turn = 2;

}  // namespace

void RangeSamples::add(std::uint64_t offset, std::span<const std::byte> range) {
  bytes_since_turn_ += range.size();
  if (ranges_++ % stride_ != 0) return;
  if (samples_.size() == max_samples) {
    for (std::size_t i = 1; i < max_samples / 2; ++i) samples_[i] = std::move(samples_[2 * i]);
    samples_.resize(max_samples / 2);
    stride_ *= 2;
  }
  const std::size_t size = std::min(sample_size, range.size());
  const std::size_t middle = (range.size() - size) / 2;
  samples_.push_back({offset + middle, {reinterpret_cast<const char*>(&range[middle]), size}});
}

std::vector<RangeSamples::Sample> RangeSamples::take_turn() {
  const std::uint64_t affordable = min_samples_in_turn + std::exchange(bytes_since_turn_, 0) / MiB;
  std::vector<Sample> taken(std::min(affordable, samples_.size()));
  for (Sample& each : taken) each = samples_[next_++ % samples_.size()];
  return taken;
}

}  // namespace headrace::storage::http
