#pragma once

#include <span>
#include <vector>

#include "headrace/dataset.hpp"
#include "record_gather.hpp"

namespace headrace {

/// One tensor of a dataset's records, and how it is converted.
struct Field {
  TensorInfo delivered;
  RecordGather gather;  ///< Only what describes a record is set.
  std::vector<Normal> normals;

  /// These two are as stored.
  std::uint64_t bytes() const { return std::uint64_t{gather.elements} * gather.element.from_width; }
  std::uint64_t step_bytes() const {
    return std::uint64_t{gather.step} * gather.element.from_width;
  }
};

/// Throws unless the options' conversions suit the stored records.
std::vector<Field> make_fields(std::span<const TensorInfo> stored, const DatasetOptions& options);

}  // namespace headrace
