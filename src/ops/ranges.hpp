// Turning the ranges of a readv or writev into what the planner takes.
#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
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
  std::pmr::map<int, std::pmr::vector<std::pmr::vector<Piece>>> by_device;
};

/// Reads are cut off at `file_size`. Throws for a range that cannot be moved. The lists lie in
/// `memory`.
SortedRanges sort_ranges(Direction direction, std::span<const FileRange> ranges,
                         std::uint64_t file_size, std::string_view file,
                         std::pmr::memory_resource* memory);

}  // namespace headrace
