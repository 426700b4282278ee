#include "storage/local/page_cache.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "util/arithmetic.hpp"

namespace headrace::storage::local {
namespace {

// MADV_POPULATE_READ, which older headers lack. It fails where a touch would raise SIGBUS.
constexpr int populate_read = 22;
constexpr std::uint64_t max_samples = 4;
// A sample takes as long as copying a few KiB, whatever the size of a page.
constexpr std::uint64_t bytes_per_sample = 128 * KiB;
// The calls skipped between two blocking probes double this often: up to 255, or 1 GiB of chunks.
constexpr int max_doublings = 8;
constexpr int lustre_magic = 0x0BD00BD0;

bool mincore_says_resident(std::byte* page) {
  unsigned char state = 1;
  return ::mincore(page, 1, &state) != 0 || (state & 1U) != 0;
}

rusage thread_usage() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage;
}

std::int64_t context_switches(const rusage& usage) { return usage.ru_nvcsw + usage.ru_nivcsw; }

}  // namespace

void cache_as_huge_pages(int fd, Extent extent) {
  // Parallel page faults can deadlock a FUSE daemon, such as hf-mount.
  struct statfs mount{};
  if (::fstatfs(fd, &mount) == 0 && mount.f_type == FUSE_SUPER_MAGIC) return;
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

Residency::Residency(int fd, std::uint64_t file_size) : fd_(fd) {
  // No page this far past the end is cached, however large the kernel's folios are.
  const std::uint64_t beyond = align_up(file_size, page_size()) + 1024 * MiB;
  const Mapping absent(page_size(), PROT_NONE, MAP_SHARED, fd, beyond);
  if (absent && !mincore_says_resident(absent.bytes().data())) {
    view_ = Mapping(std::max(file_size, page_size()), PROT_NONE, MAP_SHARED, fd);
  }
}

bool Residency::is_cached(Extent extent) {
  if (calls_to_skip_ > 0 && calls_to_skip_.fetch_sub(1) > 0) return false;
  // The pages differ from run to run, so that those an earlier probe cached do not mislead.
  thread_local std::minstd_rand random(
      static_cast<unsigned>(std::chrono::steady_clock::now().time_since_epoch().count()));
  const std::uint64_t first = extent.offset / page_size();
  const std::uint64_t pages = align_up(extent.end(), page_size()) / page_size() - first;
  const std::uint64_t samples =
      std::min({max_samples, pages, 1 + pages * page_size() / bytes_per_sample});
  for (std::uint64_t sample = samples; sample-- > 0;) {
    const std::uint64_t page = first + pages * sample / samples + random() % (pages / samples);
    if (!has_page(page * page_size())) return false;
  }
  if (waits_in_a_row_ > 0) waits_in_a_row_ = 0;
  return true;
}

bool Residency::has_page(std::uint64_t offset) {
  if (!view_) return probe_page(offset);
  if (offset < view_.bytes().size()) return mincore_says_resident(&view_.bytes()[offset]);
  const Mapping grown(page_size(), PROT_NONE, MAP_SHARED, fd_, offset);
  return grown && mincore_says_resident(grown.bytes().data());
}

bool Residency::probe_page(std::uint64_t offset) {
  if (can_read_without_waiting_) {
    const std::int64_t blocks_before = thread_usage().ru_inblock;
    char byte = 0;
    const iovec one{&byte, 1};
    if (::preadv2(fd_, &one, 1, static_cast<off_t>(offset), RWF_NOWAIT) >= 0)
      return thread_usage().ru_inblock == blocks_before;
    if (errno == EAGAIN) return false;
    can_read_without_waiting_ = false;
  }
  return probe_page_by_blocking_read(offset);
}

// For file systems that refuse RWF_NOWAIT.
bool Residency::probe_page_by_blocking_read(std::uint64_t offset) {
  // On an overlay of a local drive, this starts a read that is counted, and does not wait for it.
  const rusage before = thread_usage();
  posix_fadvise(fd_, static_cast<off_t>(offset), 1, POSIX_FADV_WILLNEED);
  if (thread_usage().ru_inblock != before.ru_inblock) return false;

  // Lustre ignores that advice, and FUSE does not count its reads. There the page was absent if
  // reading it gives the CPU away. A FUSE daemon may preempt this thread before it can sleep.
  char byte = 0;
  const bool has_read = ::pread(fd_, &byte, 1, static_cast<off_t>(offset)) >= 0;
  const rusage after = thread_usage();
  if (has_read && after.ru_inblock == before.ru_inblock &&
      context_switches(after) == context_switches(before)) {
    return true;
  }
  const int waits = waits_in_a_row_;
  waits_in_a_row_ = std::min(waits + 1, max_doublings);
  calls_to_skip_ = (1 << waits) - 1;
  return false;
}

void stop_read_ahead(int fd) {
  struct statfs mount{};
  if (::fstatfs(fd, &mount) == 0 && mount.f_type == lustre_magic) return;
  posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
}

}  // namespace headrace::storage::local
