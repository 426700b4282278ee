#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "headrace/stats.hpp"

namespace headrace {

/// Counts whole numbers under the bounds 1, 2, 4 and so on, of which there are `Bounds`.
template <std::size_t Bounds>
class Buckets {
 public:
  void add(std::uint64_t value, double exactly) {
    const std::size_t bucket = std::bit_width(std::max<std::uint64_t>(value, 1) - 1);
    ++counts_.at(std::min(bucket, Bounds));
    sum_ += exactly;
  }

  /// A whole number stands for one part in `per_unit` of the histogram's unit.
  void add_to(Histogram& histogram, double per_unit) const {
    histogram.bounds.resize(Bounds);
    histogram.counts.resize(Bounds + 1);
    for (std::size_t i = 0; i <= Bounds; ++i) {
      if (i < Bounds) histogram.bounds[i] = static_cast<double>(std::uint64_t{1} << i) / per_unit;
      histogram.counts[i] += counts_.at(i);
    }
    histogram.sum += sum_;
  }

 private:
  std::array<std::uint64_t, Bounds + 1> counts_{};
  double sum_ = 0;
};

}  // namespace headrace
