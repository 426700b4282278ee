#include "engine/ranges.hpp"

#include <algorithm>
#include <limits>

#include "util/error.hpp"

namespace headrace::engine {
namespace {

// The largest file offset, less room to round up to a block.
constexpr std::uint64_t largest_offset = std::numeric_limits<std::int64_t>::max() - (1U << 30U);

// A range that overlaps others looks for room in only this many of the latest lists.
constexpr std::ptrdiff_t lists_to_try = 16;

std::uint64_t count_of(const FileRange& range, Direction direction, std::uint64_t file_size,
                       std::string_view file) {
  const auto& [buffer, offset] = range;
  if (buffer.data == nullptr && buffer.size > 0) {
    fail(ErrorKind::argument, "{}: a buffer of {} bytes has no address", file, buffer.size);
  }
  if (direction == Direction::read) {
    return std::min(buffer.size, file_size - std::min(offset, file_size));
  }
  if (offset > largest_offset || buffer.size > largest_offset - offset) {
    fail(ErrorKind::argument, "{}: offset {} is past the largest that a file has", file, offset);
  }
  return buffer.size;
}

}  // namespace

SortedRanges sort_ranges(Direction direction, std::span<const FileRange> ranges,
                         std::uint64_t file_size, std::string_view file) {
  SortedRanges sorted;
  std::vector<std::pair<std::uint64_t, std::size_t>> order;
  sorted.counts.reserve(ranges.size());
  order.reserve(ranges.size());
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    sorted.bytes += sorted.counts.emplace_back(count_of(ranges[i], direction, file_size, file));
    if (sorted.counts[i] > 0) order.emplace_back(ranges[i].offset, i);
  }
  std::ranges::sort(order);

  std::uint64_t reached = 0;
  for (const auto& [offset, i] : order) {
    if (direction == Direction::write && offset < reached) {
      fail(ErrorKind::argument, "{}: two of the ranges to write overlap at offset {}", file,
           offset);
    }
    const device::Piece piece{offset, ranges[i].buffer.data, {}, 0, sorted.counts[i]};
    reached = piece.end();
    auto& lists = sorted.by_device[ranges[i].buffer.device.ordinal()];
    const auto latest = lists.end() - std::min(lists_to_try, std::ssize(lists));
    const auto room = std::find_if(
        latest, lists.end(), [&](const auto& list) { return list.back().end() <= piece.origin; });
    (room == lists.end() ? lists.emplace_back() : *room).push_back(piece);
  }
  return sorted;
}

}  // namespace headrace::engine
