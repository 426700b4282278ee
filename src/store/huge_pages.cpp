#include "huge_pages.hpp"

#include "arithmetic.hpp"
#include "handles.hpp"

namespace headrace {
namespace {

// MADV_POPULATE_READ, which older headers lack. It fails where a touch would raise SIGBUS.
constexpr int populate_read = 22;

}  // namespace

void cache_as_huge_pages(int fd, Extent extent) {
  const std::uint64_t first = align_down(extent.offset, huge_page);
  const std::uint64_t size = align_up(extent.end(), huge_page) - first;
  const Mapping view(size, PROT_READ, MAP_SHARED, fd, first);
  std::byte* const start = view.bytes().data();
  // Without MADV_RANDOM, each fault would read the next block too.
  if (!view || ::madvise(start, size, MADV_HUGEPAGE) != 0 ||
      ::madvise(start, size, MADV_RANDOM) != 0)
    return;
  // One fault for each block, since an older kernel reads only that page, and waits for it.
  for (std::uint64_t at = 0; at < size; at += huge_page) {
    if (::madvise(&view.bytes()[at], page_size(), populate_read) != 0) return;
  }
}

}  // namespace headrace
