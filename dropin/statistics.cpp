#include "statistics.hpp"

#include <algorithm>
#include <bit>

#include "calls.hpp"
#include "process.hpp"

namespace headrace::dropin {

void Statistics::count(Outcomes Level1::* calls) {
  if (!is_on) return;
  const std::lock_guard lock(mutex);
  ++(counts.detailed.basic.*calls).succeeded;
}

void Statistics::count(Direction direction, DeviceId device, const Report& report) {
  if (!is_on) return;
  constexpr std::uint64_t million = 1'000'000;
  const auto index = static_cast<size_t>(direction);
  const auto microseconds = static_cast<std::uint64_t>(report.seconds * million) + 1;
  const std::lock_guard lock(mutex);
  Level1& basic = counts.detailed.basic;
  const std::uint64_t operations = ++basic.operations.at(index).succeeded;
  const std::uint64_t bytes = basic.bytes.at(index) += report.bytes;
  const std::uint64_t time = basic.total_latency.at(index) += microseconds;
  basic.mean_latency.at(index) = time / operations;
  basic.rate.at(index) = bytes / time * million;
  basic.operation_rate.at(index) = operations * million / time;
  auto& sizes = counts.detailed.sizes.at(index);
  ++sizes.at(std::min<size_t>(std::bit_width(report.bytes / (4 * KiB)), sizes.size() - 1));

  const auto ordinal = static_cast<std::uint32_t>(device.ordinal());
  if (ordinal >= counts.gpus.each.size()) return;
  counts.gpus.count = std::max(counts.gpus.count, ordinal + 1);
  GpuCounts& gpu = counts.gpus.each.at(ordinal);
  PathCounts& path = direction == Direction::read ? gpu.reads : gpu.writes;
  path.bytes += report.bytes;
  path.duration += microseconds;
  path.rate = path.bytes / path.duration * million;
  ++path.total;
  ++path.posix;
}

Level3 Statistics::read(int min_level) {
  expect(level >= min_level);
  const std::lock_guard lock(mutex);
  return counts;
}

Status cuFileSetStatsLevel(int level) {
  expect(level >= 0 && level <= 3);
  process().statistics.level = level;
  process().statistics.is_on = level > 0;
  return {};
}

Status cuFileGetStatsLevel(int* level) {
  expect(level != nullptr);
  *level = process().statistics.level;
  return {};
}

Status cuFileStatsStart() {
  expect(process().statistics.level > 0, internal_error);
  process().statistics.is_on = true;
  return {};
}

Status cuFileStatsStop() {
  process().statistics.is_on = false;
  return {};
}

Status cuFileStatsReset() {
  const std::lock_guard lock(process().statistics.mutex);
  process().statistics.counts = {};
  return {};
}

Status cuFileGetStatsL1(Level1* stats) {
  expect(stats != nullptr);
  *stats = process().statistics.read(1).detailed.basic;
  return {};
}

Status cuFileGetStatsL2(Level2* stats) {
  expect(stats != nullptr);
  *stats = process().statistics.read(2).detailed;
  return {};
}

Status cuFileGetStatsL3(Level3* stats) {
  expect(stats != nullptr);
  *stats = process().statistics.read(3);
  return {};
}

}  // namespace headrace::dropin
