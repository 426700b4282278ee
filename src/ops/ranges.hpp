// Turning the ranges of a readv or writev into what the planner takes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "direction.hpp"
#include "headrace/file.hpp"
#include "piece.hpp"

namespace headrace {

struct SortedRanges {
  std::vector<std::uint64_t> counts;
  std::uint64_t bytes = 0;
  /// For each GPU's ordinal, or -1: lists of pieces that are in file order and do not overlap.
  std::map<int, std::vector<std::vector<Piece>>> by_device;
};

/// Reads are cut off at `file_size`. Throws for a range that cannot be moved.
SortedRanges sort_ranges(Direction direction, std::span<const FileRange> ranges,
                         std::uint64_t file_size, std::string_view file);

}  // namespace headrace
