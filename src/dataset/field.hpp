// The fields of a dataset's records, and the conversion of each.
#pragma once

#include <span>
#include <vector>

#include "device/record_gather.hpp"
#include "headrace/dataset.hpp"

namespace headrace::dataset {

/// One tensor of a record, and how it is converted.
struct Field {
  TensorInfo delivered;
  device::RecordGather gather;  ///< Only the members that describe one record are set.
  std::vector<device::Normalization> normalizations;

  /// The stored size of the field, and the distance between consecutive records, which is less
  /// where they overlap.
  std::uint64_t bytes() const { return std::uint64_t{gather.elements} * gather.element.from_width; }
  std::uint64_t step_bytes() const {
    return std::uint64_t{gather.step} * gather.element.from_width;
  }
};

/// Applies the conversions in `options` to the stored fields. Throws if they do not fit.
std::vector<Field> make_fields(std::span<const TensorInfo> stored, const DatasetOptions& options);

}  // namespace headrace::dataset
