#include "tmpfs_view.hpp"

#include <sys/uio.h>

#include "arithmetic.hpp"

namespace headrace {

TmpfsView::TmpfsView(int fd, const struct stat& facts) {
  // Touching a hole through a mapping would fill it.
  if (facts.st_blocks * S_BLKSIZE < facts.st_size) return;
  whole_ = Mapping(static_cast<std::uint64_t>(facts.st_size), PROT_READ, MAP_SHARED, fd);
  if (whole_) madvise(whole_.bytes().data(), whole_.bytes().size(), MADV_SEQUENTIAL);
}

bool TmpfsView::copy(std::uint64_t offset, std::span<std::byte> out) const {
  constexpr std::uint64_t least_worth_mapping = 256 * KiB;
  const auto whole = whole_.bytes();
  if (out.size() < least_worth_mapping || offset + out.size() > whole.size()) return false;
  // The kernel does the copy, so a file that was cut short gives an error and not SIGBUS.
  const iovec from{&whole[offset], out.size()};
  const iovec to{out.data(), out.size()};
  const ssize_t count = process_vm_writev(getpid(), &from, 1, &to, 1, 0);
  // Each thread unmaps its own pages; closing the file would do them all on one.
  const std::uint64_t first = align_down(offset, page_size());
  madvise(&whole[first], offset + out.size() - first, MADV_DONTNEED);
  return count == std::ssize(out);
}

}  // namespace headrace
