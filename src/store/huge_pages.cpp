#include "huge_pages.hpp"

#include "advised_view.hpp"
#include "arithmetic.hpp"

namespace headrace {
namespace {

// MADV_POPULATE_READ, which older headers lack. It fails where a touch would raise SIGBUS.
constexpr int populate_read = 22;

}  // namespace

void cache_as_huge_pages(int fd, Extent extent) {
  const std::uint64_t first = align_down(extent.offset, huge_page);
  const std::uint64_t size = align_up(extent.end(), huge_page) - first;
  // Without MADV_RANDOM, each fault would read the next block too.
  const Mapping view = advised_view(fd, {first, size}, {MADV_HUGEPAGE, MADV_RANDOM});
  if (!view) return;
  // One fault for each block, since an older kernel reads only that page, and waits for it.
  for (std::uint64_t at = 0; at < size; at += huge_page) {
    if (::madvise(&view.bytes()[at], page_size(), populate_read) != 0) return;
  }
}

}  // namespace headrace
