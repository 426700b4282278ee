#include "engine/sizing.hpp"

#include <algorithm>
#include <iterator>

#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::engine {
namespace {

// Pinning in place is worth about four threads of pread, but takes a lock that blocks every other
// copy. With more threads than this, it only slows them.
constexpr unsigned max_threads_for_mapped = 3;
// Each window has a fixed cost, which smaller ones do not earn back.
constexpr std::uint64_t min_window_for_mapped = 32 * MiB;

void place_threads(Sizing& sizing, const node::CpuAllowance& cores, const node::NumaNode& numa) {
  std::ranges::set_intersection(cores.cpus, numa.cpus, std::back_inserter(sizing.cpus));
  if (sizing.cpus.size() >= std::min(sizing.threads, max_threads_for_mapped + 1)) {
    sizing.threads = std::min(sizing.threads, static_cast<unsigned>(sizing.cpus.size()));
    return;
  }
  sizing.cpus.clear();
  sizing.fallbacks.push_back(
      {"numa_remote",
       fmt::format("Too few usable cores are on the GPU's NUMA node {}, so threads run on others.",
                   numa.id),
       fmt::format("Give this process cores on node {}.", numa.id)});
}

// Subslots need room for three batches: one is copied, one waits and one is gathered. With fewer,
// whole slots are faster, and more spill from the CPU's cache. A third of the slots stay whole, for
// the drives.
void size_subslots(Sizing& sizing, device::Batching batching) {
  if (batching.size == 0 || sizing.slot_size < 2 * batching.size || sizing.prefer_mapped) return;
  const std::uint64_t in_a_slot = sizing.slot_size / batching.size;
  const std::uint64_t in_batches = 3 * std::uint64_t{batching.count};
  const std::uint64_t wanted = align_up(in_batches + sizing.threads, in_a_slot) / in_a_slot;
  const std::uint64_t divided = std::min<std::uint64_t>(wanted, sizing.slots * 2 / 3);
  if (divided * in_a_slot < in_batches) return;
  sizing.subslot_size = batching.size;
  sizing.divided_slots = static_cast<unsigned>(divided);
}

}  // namespace

Sizing size_pipeline(const node::Settings& settings, const node::CpuAllowance& cores,
                     const std::optional<node::NumaNode>& numa, device::Batching batching) {
  Sizing sizing;
  sizing.threads = std::min(static_cast<unsigned>(settings.threads), cores.usable);
  if (sizing.threads < settings.threads && cores.usable < cores.online) {
    sizing.fallbacks.push_back(
        {"cpu_limited",
         fmt::format(
             "The affinity mask or cgroup quota allows {} of {} cores, so fewer threads copy.",
             cores.usable, cores.online),
         "Allow more cores for faster loads from the page cache."});
  }
  if (numa) place_threads(sizing, cores, *numa);

  sizing.slot_size = device::slot_size(settings);
  sizing.queue_depth = static_cast<unsigned>(settings.queue_depth);
  // As many as the host has slots for reads, so that DMA keeps as much in flight on several drives.
  sizing.device_slots = static_cast<unsigned>(
      std::min(3 * settings.queue_depth / 2, settings.scratch_budget / 3 / sizing.slot_size));
  sizing.codec_scratch = settings.decode_gpu_budget;
  sizing.force_direct = settings.force_cufile;
  sizing.page_cache = settings.page_cache;
  // Slots get half of the budget; or a quarter, where windows do most of the work.
  const bool few_threads = settings.mapped && sizing.threads <= max_threads_for_mapped;
  const std::uint64_t affordable = settings.pinned_budget / sizing.slot_size;
  // More slots than this only spread the copies over more of the CPU's cache.
  const std::uint64_t wanted =
      1 + 3 * std::uint64_t{std::max(sizing.threads, sizing.queue_depth)} / 2;
  sizing.slots = static_cast<unsigned>(std::min(
      wanted, std::max(affordable / (few_threads ? 4 : 2),
                       std::min<std::uint64_t>(device::min_slots, affordable - Sizing::windows))));
  sizing.window_size = (affordable - sizing.slots) / Sizing::windows * sizing.slot_size;
  sizing.spare_slots =
      static_cast<unsigned>(std::min(affordable - sizing.slots, settings.connections));
  sizing.prefer_mapped = few_threads && sizing.window_size >= min_window_for_mapped;
  size_subslots(sizing, batching);
  return sizing;
}

}  // namespace headrace::engine
