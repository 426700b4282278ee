// Turns the ranges of a readv or writev into the sorted pieces that the planner takes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "device/piece.hpp"
#include "headrace/file.hpp"
#include "util/extent.hpp"

namespace headrace::engine {

struct SortedRanges {
  /// The bytes that each range moves, in the caller's order.
  std::vector<std::uint64_t> counts;
  std::uint64_t bytes = 0;
  /// The key is a device's ordinal. Within each list, the pieces are in file order and do not
  /// overlap.
  std::map<int, std::vector<std::vector<device::Piece>>> by_device;
};

/// Reads are cut off at `file_size`. Throws for an invalid range, and for writes that overlap.
SortedRanges sort_ranges(Direction direction, std::span<const FileRange> ranges,
                         std::uint64_t file_size, std::string_view file);

}  // namespace headrace::engine
