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
  /// Does not own `fd`, on which read-ahead must be off unless it `uses_mincore`.
  Residency(int fd, std::uint64_t file_size);

  bool is_cached(Extent extent);
  /// False where mincore is of no use. For a file that the caller neither owns nor may write, it
  /// calls every page resident. Pages are then probed, which caches about one in a thousand.
  bool uses_mincore() const { return static_cast<bool>(view_); }

 private:
  bool has_page(std::uint64_t offset);
  bool probe_page(std::uint64_t offset);

  const int fd_;
  Mapping view_;  // never touched
  std::atomic<bool> can_read_without_waiting_ = true;
};

}  // namespace headrace
