// Finding out what the kernel's page cache holds of a file, and filling it.
#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>

#include "util/extent.hpp"
#include "util/handles.hpp"

namespace headrace::storage::local {

/// Maps the extent for reading, with each advice given before any page comes in.
/// If a step fails, the mapping is false and errno says why.
inline Mapping advised_view(int fd, Extent extent, std::initializer_list<int> advice) {
  // A readable mapping would be filled and locked at once in a process that has called mlockall.
  Mapping view(extent.size, PROT_NONE, MAP_SHARED, fd, extent.offset);
  std::byte* const start = view.bytes().data();
  if (!view || ::munlock(start, extent.size) != 0) return {};
  for (const int each : advice) {
    if (::madvise(start, extent.size, each) != 0) return {};
  }
  if (::mprotect(start, extent.size, PROT_READ) != 0) return {};
  return view;
}

/// Brings the blocks of 2 MiB that the extent touches into the page cache, each as one page.
/// pread would add 512 pages for each, under a lock on the file on which other readers spin.
///
/// This is only advice: a kernel or file system without such pages may leave nearly all to pread.
void cache_as_huge_pages(int fd, Extent extent);

/// Estimates which ranges of a file are in the page cache, from a few pages of each range.
/// A wrong estimate costs only time. Thread-safe.
class Residency {
 public:
  /// Does not own `fd`. Unless it `uses_mincore`, call `stop_read_ahead(fd)` before `is_cached`.
  Residency(int fd, std::uint64_t file_size);

  bool is_cached(Extent extent);
  /// False where mincore is of no use. For a file that the caller neither owns nor may write, it
  /// calls every page resident. Pages are then probed, which caches about one in a thousand.
  bool uses_mincore() const { return static_cast<bool>(view_); }

 private:
  bool has_page(std::uint64_t offset);
  bool probe_page(std::uint64_t offset);
  bool probe_page_by_blocking_read(std::uint64_t offset);

  const int fd_;
  Mapping view_;  // never touched
  std::atomic<bool> can_read_without_waiting_ = true;
  // A probe that waits for storage is slow, so after several in a row, `is_cached` answers false
  // for some calls without probing.
  std::atomic<int> waits_in_a_row_ = 0;
  std::atomic<int> calls_to_skip_ = 0;
};

/// Keeps small reads of `fd` from filling the page cache with the bytes that follow them. It does
/// nothing on Lustre, which needs its read-ahead to fetch even one large read in large requests.
void stop_read_ahead(int fd);

}  // namespace headrace::storage::local
