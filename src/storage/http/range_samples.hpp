// A server whose validator is made of a file's date does not show a replacement that keeps the
// date. So a store keeps samples of what it has delivered, and later asks for those bytes again.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace headrace::storage::http {

/// Keeps a bounded number of samples, spread evenly over all the ranges so far. Not thread-safe.
class RangeSamples {
 public:
  struct Sample {
    std::uint64_t offset = 0;
    std::string bytes;
  };

  void add(std::uint64_t offset, std::span<const std::byte> range);
  /// The samples to compare now: all of them after many bytes, and else a few, in turn.
  std::vector<Sample> take_turn();

 private:
  std::vector<Sample> samples_;
  std::uint64_t ranges_ = 0;
  std::uint64_t stride_ = 1;  // in ranges, from one sample to the next
  std::uint64_t bytes_since_turn_ = 0;
  std::size_t next_ = 0;
};

}  // namespace headrace::storage::http
