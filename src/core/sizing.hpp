// How a pipeline is sized for the options and the node.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/report.hpp"
#include "settings.hpp"
#include "system.hpp"

namespace headrace {

/// The small copies that a device sends as one, at the rate of a large one. 0 if it cannot.
struct Batching {
  std::uint64_t size = 0;
  unsigned count = 0;
};

struct Sizing {
  /// One is pinned while one is copied and one is released.
  static constexpr unsigned windows = 3;

  unsigned threads = 1;
  std::vector<int> cpus;  ///< Where the threads run; empty leaves that to the kernel.
  std::uint64_t slot_size = 0;
  unsigned slots = 0;
  /// Reads from the page cache take only a part of a slot, unless this is 0. Small parts are filled
  /// sooner and stay in the CPU's caches, but only a device that makes batches can afford them.
  std::uint64_t part_size = 0;
  unsigned divided_slots = 0;     ///< The most that are in parts at once.
  std::uint64_t window_size = 0;  ///< Slots and windows together stay within the pinned budget.
  /// A server needs more reads in flight than a drive. These take the windows' share of the budget,
  /// and so are not pinned where windows are preferred.
  unsigned spare_slots = 0;
  unsigned queue_depth = 0;
  unsigned device_slots = 0;    ///< For the direct route, from the scratch budget.
  bool has_spare_core = false;  ///< For a caller to copy on while it waits.
  unsigned decode_lanes = 0;    ///< Batches of frames that a GPU may hold at once.
  std::uint64_t decode_lane_size = 0;
  bool prefer_mapped = false;
  bool force_direct = false;
  std::vector<Reason> fallbacks;

  /// Ranges from this size are worth DMA, and worth writing past the page cache.
  std::uint64_t least_large_range() const { return std::min(MiB, slot_size / 2); }
};

/// The bytes in a slot. A device may keep two slots' worth of scratch.
std::uint64_t slot_size(const Settings& settings);

Sizing size_pipeline(const Settings& settings, const CpuAllowance& cores,
                     const std::optional<NumaNode>& numa, Batching batching = {});

}  // namespace headrace
