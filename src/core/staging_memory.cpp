#include "staging_memory.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>

#include "arithmetic.hpp"

namespace headrace {
namespace {

// Where a container refuses this, pages still land beside the threads that first touch them.
void prefer_node(std::span<std::byte> memory, int node) {
  const auto bit = static_cast<std::size_t>(node);
  std::vector<std::uint64_t> mask(bit / 64 + 2);
  mask[bit / 64] = std::uint64_t{1} << bit % 64;
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, mask.data(), mask.size() * 64,
          0);
}

}  // namespace

StagingMemory::StagingMemory(std::uint64_t size, const std::optional<NumaNode>& numa)
    : mapping_(size + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS) {
  if (!mapping_) return;
  const auto address = reinterpret_cast<std::uintptr_t>(mapping_.bytes().data());
  bytes_ = mapping_.bytes().subspan(align_up(address, huge_page) - address, size);
  // Huge pages pin several times faster. A fork must not make pages under DMA copy-on-write.
  madvise(bytes_.data(), size, MADV_HUGEPAGE);
  madvise(bytes_.data(), size, MADV_DONTFORK);
  if (numa) prefer_node(bytes_, numa->id);
}

}  // namespace headrace
