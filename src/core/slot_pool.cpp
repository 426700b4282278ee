#include "slot_pool.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include "arithmetic.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t huge_page = 2 * MiB;

// Where a container refuses this, pages still land beside the threads that first touch them.
void prefer_node(std::span<std::byte> memory, int node) {
  const auto bit = static_cast<std::size_t>(node);
  std::vector<std::uint64_t> mask(bit / 64 + 2);
  mask[bit / 64] = std::uint64_t{1} << bit % 64;
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, mask.data(), mask.size() * 64,
          0);
}

}  // namespace

SlotPool::SlotPool(unsigned count) : slots_(count) {
  for (std::size_t i = count; i-- > 0;) free_.push_back(&slots_[i]);
}

SlotPool::SlotPool(unsigned count, std::uint64_t slot_size, const std::optional<NumaNode>& numa)
    : SlotPool(count) {
  memory_ = {count * slot_size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS};
  if (!memory_) {
    fail(ErrorKind::out_of_memory,
         "cannot reserve {} for staging; lower the option 'pinned_budget'",
         format_bytes(count * slot_size));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(memory_.bytes().data());
  const auto all =
      memory_.bytes().subspan(align_up(address, huge_page) - address, count * slot_size);
  // Huge pages pin several times faster. A fork must not make pages under DMA copy-on-write.
  madvise(all.data(), all.size(), MADV_HUGEPAGE);
  madvise(all.data(), all.size(), MADV_DONTFORK);
  if (numa) prefer_node(all, numa->id);
  for (std::size_t i = 0; i < count; ++i) slots_[i].bytes = all.subspan(i * slot_size, slot_size);
}

Slot* SlotPool::lease() {
  Slot* slot = free_.back();
  free_.pop_back();
  return slot;
}

Region allocate_for_dma(Device& device, std::uint64_t bytes) {
  constexpr std::uint64_t gpu_page = 64 * KiB;
  // Large allocations are aligned as a rule, and asking for more would waste a whole 2 MiB.
  for (const std::uint64_t spare : {std::uint64_t{0}, gpu_page}) {
    const Region region = device.allocate(bytes + spare);
    const auto address = reinterpret_cast<std::uintptr_t>(region.data);
    const std::uint64_t skip = align_up(address, gpu_page) - address;
    if (skip <= spare) return region.subrange(skip, bytes);
  }
  throw std::bad_alloc();
}

}  // namespace headrace
