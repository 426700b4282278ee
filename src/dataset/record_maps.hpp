// The two RecordMaps: a weighted mixture of sources, and what an earlier group of ranks left of an
// epoch. docs/formats.md specifies both, and saved states depend on them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "dataset/order.hpp"

namespace headrace::dataset {

/// One source of a mixture.
struct MixedSource {
  std::uint64_t first = 0;    ///< The number of its first record.
  std::uint64_t records = 0;  ///< That it has.
  std::uint64_t taken = 0;    ///< The records that each epoch takes from it.
};

/// Divides an epoch by the weights. It has as many records as the sources whose weight is not 0.
/// Source i has the records from `bounds[i]` up to `bounds[i + 1]`. Throws for bad weights.
std::vector<MixedSource> mix_sources(std::span<const std::uint64_t> bounds,
                                     std::span<const double> weights);

/// Each source is read in cycles, which go on from one epoch to the next. So a source repeats a
/// record only once it has given all of them.
class Mixture final : public RecordMap {
 public:
  /// `sources` must outlive the mixture.
  Mixture(std::span<const MixedSource> sources, const OrderConfig& config, std::uint64_t epoch)
      : sources_(sources), config_(config), epoch_(epoch) {}

  RecordRun find(std::uint64_t index) const override;

 private:
  RecordRun in_source(std::size_t source, std::uint64_t index) const;

  const std::span<const MixedSource> sources_;
  const OrderConfig config_;
  const std::uint64_t epoch_;
};

/// The records that the ranks of another world size had not delivered.
class Remainder final : public RecordMap {
 public:
  /// Every rank has the positions from `first` up to `end` left.
  struct Part {
    Order order;
    std::uint64_t first = 0;
    std::uint64_t end = 0;
  };

  /// The records that the last part's order gives to no rank are left too.
  explicit Remainder(std::vector<Part> parts) : parts_(std::move(parts)) {}

  std::uint64_t size() const;
  RecordRun find(std::uint64_t index) const override;

 private:
  const std::vector<Part> parts_;
};

}  // namespace headrace::dataset
