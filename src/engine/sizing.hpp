// Derives a pipeline's threads, slots and windows from the options and the node.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "device/device.hpp"
#include "device/staging_memory.hpp"
#include "headrace/report.hpp"
#include "node/settings.hpp"
#include "node/system.hpp"

namespace headrace::engine {

struct Sizing {
  /// Mapped windows in use at once: one is being pinned, one copied and one released.
  static constexpr unsigned windows = 3;

  unsigned threads = 1;
  std::vector<int> cpus;  ///< Where the threads run; empty leaves that to the kernel.
  std::uint64_t slot_size = 0;
  unsigned slots = 0;
  /// Unless this is 0, a read from the page cache takes only a *subslot* of this size. Subslots
  /// fill sooner and stay in the CPU's caches, but only a device that batches copies can afford
  /// them.
  std::uint64_t subslot_size = 0;
  unsigned divided_slots = 0;     ///< The most slots that are divided into subslots at once.
  std::uint64_t window_size = 0;  ///< Slots and windows together stay within the pinned budget.
  /// Extra slots for remote chunks, since a server needs more reads in flight than a drive. They
  /// use the windows' share of the budget, and so are not pinned with `prefer_mapped`.
  unsigned spare_slots = 0;
  unsigned queue_depth = 0;
  unsigned device_slots = 0;        ///< For the direct route, from the scratch budget.
  std::uint64_t codec_scratch = 0;  ///< See CodecScratch.
  bool prefer_mapped = false;
  bool force_direct = false;
  PageCacheMode page_cache = PageCacheMode::automatic;
  std::vector<Reason> fallbacks;

  /// Ranges of at least this size are worth DMA, and worth writing past the page cache.
  std::uint64_t min_large_range() const { return std::min(MiB, slot_size / 2); }
};

Sizing size_pipeline(const node::Settings& settings, const node::CpuAllowance& cores,
                     const std::optional<node::NumaNode>& numa, device::Batching batching = {});

}  // namespace headrace::engine
