#include "residency.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "arithmetic.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t most_samples = 4;
// A sample takes as long as copying a page or two.
constexpr std::uint64_t pages_per_sample = 32;

bool mincore_says_resident(std::byte* page) {
  unsigned char state = 1;
  return ::mincore(page, 1, &state) != 0 || (state & 1U) != 0;
}

std::int64_t blocks_read_by_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

}  // namespace

Residency::Residency(int fd, std::uint64_t file_size) : fd_(fd) {
  // No page this far past the end is cached, however large the kernel's folios are.
  const std::uint64_t beyond = align_up(file_size, page_size()) + 1024 * MiB;
  const Mapping absent(page_size(), PROT_NONE, MAP_SHARED, fd, beyond);
  if (absent && !mincore_says_resident(absent.bytes().data())) {
    view_ = Mapping(std::max(file_size, page_size()), PROT_NONE, MAP_SHARED, fd);
  }
}

bool Residency::is_cached(Extent extent) {
  // The pages differ from run to run, so that those an earlier probe cached do not mislead.
  thread_local std::minstd_rand random(
      static_cast<unsigned>(std::chrono::steady_clock::now().time_since_epoch().count()));
  const std::uint64_t first = extent.offset / page_size();
  const std::uint64_t pages = align_up(extent.end(), page_size()) / page_size() - first;
  const std::uint64_t parts = std::min(most_samples, 1 + pages / pages_per_sample);
  for (std::uint64_t part = parts; part-- > 0;) {
    const std::uint64_t page = first + pages * part / parts + random() % (pages / parts);
    if (!has_page(page * page_size())) return false;
  }
  return true;
}

bool Residency::has_page(std::uint64_t offset) {
  if (!view_) return probe_page(offset);
  if (offset < view_.bytes().size()) return mincore_says_resident(&view_.bytes()[offset]);
  const Mapping grown(page_size(), PROT_NONE, MAP_SHARED, fd_, offset);
  return grown && mincore_says_resident(grown.bytes().data());
}

// Neither way waits for the drive.
bool Residency::probe_page(std::uint64_t offset) {
  const std::int64_t blocks_before = blocks_read_by_this_thread();
  if (can_read_without_waiting_) {
    char byte = 0;
    const iovec one{&byte, 1};
    if (::preadv2(fd_, &one, 1, static_cast<off_t>(offset), RWF_NOWAIT) < 0) {
      if (errno == EAGAIN) return false;
      can_read_without_waiting_ = false;
    }
  }
  // Overlay file systems refuse RWF_NOWAIT. There a page was absent if asking for it starts I/O.
  if (!can_read_without_waiting_) {
    posix_fadvise(fd_, static_cast<off_t>(offset), 1, POSIX_FADV_WILLNEED);
  }
  return blocks_read_by_this_thread() == blocks_before;
}

}  // namespace headrace
