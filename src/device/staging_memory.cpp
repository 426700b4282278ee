#include "device/staging_memory.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include <algorithm>
#include <new>
#include <vector>

#include "util/arithmetic.hpp"

namespace headrace::device {
namespace {

// If a container refuses this call, pages still go to the node of the thread that first touches
// them.
void prefer_node(std::span<std::byte> memory, int node) {
  const auto bit = static_cast<std::size_t>(node);
  std::vector<std::uint64_t> mask(bit / 64 + 2);
  mask[bit / 64] = std::uint64_t{1} << bit % 64;
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, mask.data(), mask.size() * 64,
          0);
}

}  // namespace

StagingMemory::StagingMemory(std::uint64_t size, const std::optional<node::NumaNode>& numa)
    : mapping_(size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS) {
  if (!mapping_) return;
  const auto address = reinterpret_cast<std::uintptr_t>(mapping_.bytes().data());
  bytes_ = mapping_.bytes().subspan(align_up(address, huge_page) - address, size);
  // Huge pages pin several times faster. A fork must not make pages under DMA copy-on-write.
  madvise(bytes_.data(), size, MADV_HUGEPAGE);
  madvise(bytes_.data(), size, MADV_DONTFORK);
  if (numa) prefer_node(bytes_, numa->id);
}

std::uint64_t slot_size(const node::Settings& settings) {
  // A multiple of every page size and of every alignment that a store may ask for.
  constexpr std::uint64_t slot_unit = 64 * KiB;
  const std::uint64_t size = std::min(
      {settings.chunk_size, settings.pinned_budget / min_slots, settings.scratch_budget / 4});
  return std::max(2 * slot_unit, align_down(size, slot_unit));
}

Region allocate_for_dma(Device& device, std::uint64_t bytes) {
  constexpr std::uint64_t gpu_page = 64 * KiB;
  // Large allocations are usually aligned already, and padding one would waste a whole 2 MiB page.
  for (const std::uint64_t spare : {std::uint64_t{0}, gpu_page}) {
    const Region region = device.allocate(bytes + spare);
    const auto address = reinterpret_cast<std::uintptr_t>(region.data);
    const std::uint64_t skip = align_up(address, gpu_page) - address;
    if (skip <= spare) return region.subrange(skip, bytes);
  }
  throw std::bad_alloc();
}

}  // namespace headrace::device
