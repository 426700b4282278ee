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

SlotPool::SlotPool(unsigned count, std::uint64_t slot_size, const std::optional<NumaNode>& numa)
    : memory_(count * slot_size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS),
      slots_(count) {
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
  for (std::size_t i = count; i-- > 0;) {
    slots_[i].bytes = all.subspan(i * slot_size, slot_size);
    free_.push_back(&slots_[i]);
  }
}

Slot* SlotPool::lease() {
  Slot* slot = free_.back();
  free_.pop_back();
  return slot;
}

}  // namespace headrace
