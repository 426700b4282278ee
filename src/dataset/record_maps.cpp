#include "dataset/record_maps.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "util/error.hpp"

namespace headrace::dataset {

std::vector<MixedSource> mix_sources(std::span<const std::uint64_t> bounds,
                                     std::span<const double> weights) {
  if (weights.empty()) return {};
  if (weights.size() + 1 != bounds.size())
    fail(ErrorKind::argument, "there are {} weights for {} sources", weights.size(),
         bounds.size() - 1);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!std::isnormal(total) || std::ranges::min(weights) < 0)
    fail(ErrorKind::argument, "the weights must be finite and not negative, and not all 0");
  std::vector<MixedSource> sources;
  std::uint64_t records = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    sources.push_back({bounds[i], bounds[i + 1] - bounds[i]});
    if (weights[i] == 0) continue;
    if (sources[i].records == 0)
      fail(ErrorKind::argument, "source number {} has a weight, but no records", i + 1);
    records += sources[i].records;
  }
  double sum = 0;
  std::uint64_t begin = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    sum += weights[i];
    const auto end =
        static_cast<std::uint64_t>(std::round(sum / total * static_cast<double>(records)));
    sources[i].taken = end - std::exchange(begin, end);
  }
  return sources;
}

// For a shuffle the sources lie end to end. Without one they take turns: each takes evenly spaced
// places of those that the earlier sources leave.
RecordRun Mixture::find(std::uint64_t index) const {
  std::uint64_t places = config_.records;
  for (std::size_t source = 0;; places -= sources_[source++].taken) {
    const std::uint64_t taken = sources_[source].taken;
    if (config_.shuffle != Shuffle::none || taken == config_.records) {
      if (index < taken) return in_source(source, index);
      index -= taken;
      continue;
    }
    const auto before = static_cast<std::uint64_t>(Wide{index} * taken / places);
    if (Wide{index + 1} * taken / places > before) return {in_source(source, before).first, 1};
    index -= before;
  }
}

RecordRun Mixture::in_source(std::size_t source, std::uint64_t index) const {
  const auto [first, records, taken] = sources_[source];
  const Wide count = Wide{epoch_} * taken + index;
  RecordRun run{static_cast<std::uint64_t>(count % records)};
  run.count = records - run.first;
  if (config_.shuffle != Shuffle::none) {
    const std::uint64_t key = device::draw(device::draw(config_.seed, 1 + source),
                                           static_cast<std::uint64_t>(count / records));
    run = in_random_block(run.first, records, config_.block, key);
  }
  return {first + run.first, std::min(run.count, taken - index)};
}

std::uint64_t Remainder::size() const {
  const OrderConfig& last = parts_.back().order.config();
  std::uint64_t total = last.records % last.world_size;
  for (const auto& [order, first, end] : parts_) total += order.config().world_size * (end - first);
  return total;
}

// A window that is left whole is listed in read order, which keeps its blocks together.
RecordRun Remainder::find(std::uint64_t index) const {
  for (const auto& [any_rank, first, end] : parts_) {
    const std::uint64_t count = end - first;
    if (index >= any_rank.config().world_size * count) {
      index -= any_rank.config().world_size * count;
      continue;
    }
    const Order order = any_rank.for_rank(index / count);
    const std::uint64_t position = first + index % count;
    const std::uint64_t whole_end = order.window_begin(end);
    if (position < order.window_end(first) || position >= whole_end)
      return {order.read_at(order.windows().source_of(position)).first, 1};
    const RecordRun run = order.read_at(position);
    return {run.first, std::min(run.count, whole_end - position)};
  }
  const Order& last = parts_.back().order;
  return {last.for_rank(last.config().world_size).read_at(index).first, 1};
}

}  // namespace headrace::dataset
