#pragma once

#include <atomic>
#include <cstdint>

#include "handles.hpp"
#include "piece.hpp"

namespace headrace {

/// Estimates which parts of a file are in the page cache, from a few pages of each range.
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

}  // namespace headrace
