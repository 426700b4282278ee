#include "storage/local/mapped_copier.hpp"

#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>

#include "storage/local/page_cache.hpp"
#include "util/arithmetic.hpp"

namespace headrace::storage::local {
namespace {

// Each release interrupts every core. But pages left for the end are unmapped by one thread, which
// takes nearly as long as all their copies.
constexpr std::uint64_t max_unreleased = 16 * MiB;
// A page fault also maps the pages within this distance.
constexpr std::uint64_t fault_around = 64 * KiB;

}  // namespace

bool MappedCopier::copy(std::uint64_t offset, std::span<std::byte> out) {
  const Extent extent{offset, out.size()};
  if (refusal_ != 0 || !can_copy(extent)) return false;
  std::call_once(mapped_, &MappedCopier::map, this);
  if (!view_) return false;
  // The other way round, process_vm_readv would pin the file's pages, and so take pread's lock.
  const iovec from{&view_.bytes()[offset], out.size()};
  const iovec to{out.data(), out.size()};
  const ssize_t copied = ::process_vm_writev(::gettid(), &from, 1, &to, 1, 0);
  if (copied < 0 && errno != EFAULT && errno != ENOMEM) refusal_ = errno;
  release(extent_to_release(extent));
  // Where a file was cut short meanwhile, the rest of its last page is copied as zeros.
  return std::cmp_equal(copied, out.size()) && can_copy(extent);
}

// A file with holes is left to pread, since reading a hole through a mapping allocates memory.
bool MappedCopier::can_copy(Extent extent) const {
  struct stat now{};
  return extent.end() <= size_ && ::fstat(fd_, &now) == 0 &&
         std::cmp_less_equal(extent.end(), now.st_size) && now.st_blocks * 512 >= now.st_size;
}

void MappedCopier::map() {
  // Without the advice, releasing a page would count as a read of it, and take pread's lock.
  view_ = advised_view(fd_, {0, size_}, {MADV_SEQUENTIAL});
  if (!view_) refusal_ = errno;
}

Extent MappedCopier::extent_to_release(Extent copied) {
  // This never blocks, since a forked child may have inherited the mutex locked.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return copied;
  const Extent earlier = unreleased_.size == 0 ? copied : unreleased_;
  const std::uint64_t first = std::min(earlier.offset, copied.offset);
  unreleased_ = {first, std::max(earlier.end(), copied.end()) - first};
  if (unreleased_.size <= max_unreleased) return {};
  unreleased_ = copied;
  return earlier;
}

// This may also unmap pages that another thread is copying. That thread faults them in again.
void MappedCopier::release(Extent extent) const {
  if (extent.size == 0) return;
  const std::uint64_t start =
      align_down(extent.offset - std::min(extent.offset, fault_around), page_size());
  const std::uint64_t end = std::min(extent.end() + fault_around, size_);
  ::madvise(&view_.bytes()[start], end - start, MADV_DONTNEED);
}

}  // namespace headrace::storage::local
