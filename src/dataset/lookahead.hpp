#pragma once

#include <algorithm>
#include <cstdint>

#include "arithmetic.hpp"

namespace headrace {

/// How many records to read ahead of those that the next batch needs, and how many at a time.
/// It starts small, so that the first batch comes soon and a slow consumer leaves the drive alone.
class Lookahead {
 public:
  /// What happened while one read was in flight.
  struct Flight {
    bool was_early = false;  ///< No batch needed it when it started.
    bool is_needed = false;  ///< By the next batch, now that it has ended.
    std::uint64_t consumed = 0;
  };

  Lookahead(std::uint64_t least, std::uint64_t most, std::uint64_t record_bytes)
      : most_(most),
        largest_read_(32 * MiB / record_bytes),
        depth_(std::min(most, std::max(least, reads_in_flight * MiB / record_bytes))) {}

  std::uint64_t depth() const { return depth_; }
  std::uint64_t read() const {
    return std::max<std::uint64_t>(1, std::min(depth_ / reads_in_flight, largest_read_));
  }

  /// The depth grows until a read's latency, at the consumer's pace, is under half of it.
  void observe(const Flight& flight) {
    if (flight.was_early && (flight.is_needed || 2 * flight.consumed > depth_))
      depth_ = std::min(most_, 2 * depth_);
  }

 private:
  static constexpr std::uint64_t reads_in_flight = 4;

  std::uint64_t most_;
  std::uint64_t largest_read_;
  std::uint64_t depth_;
};

}  // namespace headrace
