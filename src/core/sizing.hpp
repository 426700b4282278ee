// How a pipeline is sized for the options and the node.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/report.hpp"
#include "settings.hpp"
#include "system.hpp"

namespace headrace {

struct Sizing {
  /// One is pinned while one is copied and one is released.
  static constexpr unsigned windows = 3;

  unsigned threads = 1;
  std::vector<int> cpus;  ///< Where the threads run; empty leaves that to the kernel.
  std::uint64_t slot_size = 0;
  unsigned slots = 0;
  std::uint64_t window_size = 0;  ///< Slots and windows together stay within the pinned budget.
  unsigned queue_depth = 0;
  bool prefer_mapped = false;
  std::vector<Reason> fallbacks;
};

/// The bytes in a slot. A device may keep two slots' worth of scratch.
std::uint64_t slot_size(const Settings& settings);

Sizing size_pipeline(const Settings& settings, const CpuAllowance& cores,
                     const std::optional<NumaNode>& numa);

}  // namespace headrace
