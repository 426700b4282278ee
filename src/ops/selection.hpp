// Which tensors a job reads, which part of each, and what they become.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "headrace/load.hpp"
#include "model.hpp"

namespace headrace {

/// A Slice, resolved against its dimension.
struct Range {
  std::uint64_t start = 0;
  std::uint64_t count = 0;
  std::uint64_t step = 1;
};

struct Part {
  std::size_t tensor = 0;     ///< In the model.
  std::vector<Range> ranges;  ///< One a dimension, or none for the whole tensor.
};

/// Parts, and beside each the tensor that it yields.
struct Selection {
  std::vector<Part> parts;
  std::vector<TensorInfo> results;

  void add(const Model& model, std::size_t tensor, std::span<const Slice> slices,
           std::optional<DType> dtype);
  std::uint64_t bytes() const;
};

/// The options `names` and `filter`, as a test on names.
class NameFilter {
 public:
  /// Throws if one of `names` matches nothing in the model.
  NameFilter(const Model& model, const LoadOptions& options);
  bool accepts(const std::string& name) const;

 private:
  const LoadOptions& options_;
  std::unordered_set<std::string_view> exact_;
  std::vector<std::string> globs_;
};

/// The parts that the options ask for, in file order.
Selection select(const Model& model, const NameFilter& filter, const LoadOptions& options,
                 std::optional<DType> dtype);

/// Throws unless floating-point tensors can be converted to it.
void check_cast_target(std::optional<DType> dtype);

}  // namespace headrace
