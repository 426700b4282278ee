// Which tensors a job reads, which elements of each, and what they become.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "headrace/load.hpp"
#include "model/model_reader.hpp"

namespace headrace::model {

/// A Slice, resolved against the size of its dimension.
struct IndexRange {
  std::uint64_t start = 0;
  std::uint64_t count = 0;
  std::uint64_t step = 1;

  bool operator==(const IndexRange&) const = default;
};

/// Some or all of the elements of one stored tensor.
struct Subtensor {
  std::size_t tensor = 0;          ///< The tensor's number in the model.
  std::vector<IndexRange> ranges;  ///< One for each dimension, or none for the whole tensor.

  /// Gives a whole tensor one range for each dimension. `shape` is that of this subtensor.
  void expand_ranges(const Shape& shape);
};

/// A list of items to read. Item i is `subtensors[i]`, and becomes the tensor `results[i]`.
struct Selection {
  std::vector<Subtensor> subtensors;
  std::vector<TensorInfo> results;

  /// Adds a slice of a tensor. `dtype` converts it only if it is floating-point. Throws for slices
  /// that do not suit the tensor, and for a tensor that cannot be read.
  void add(const ModelReader& model, std::size_t tensor, std::span<const Slice> slices,
           std::optional<DType> dtype);
  void add(Subtensor subtensor, TensorInfo result);
  std::size_t size() const { return results.size(); }
  /// The bytes of all the results.
  std::uint64_t bytes() const;
};

/// The options `names` and `filter`, as a test on names. The options must outlive it.
class NameFilter {
 public:
  /// Throws if one of `names` matches nothing in the model.
  NameFilter(const ModelReader& model, const LoadOptions& options);
  bool accepts(const std::string& name) const;

 private:
  const LoadOptions& options_;
  std::unordered_set<std::string_view> exact_;
  std::vector<std::string> globs_;
};

/// The items that the filter and the options' `slices` ask for, in file order. A tensor that
/// cannot be read is an error, unless `leaves_out` is given and holds for its name.
Selection select_tensors(const ModelReader& model, const NameFilter& filter,
                         const LoadOptions& options, std::optional<DType> dtype,
                         const std::function<bool(const std::string&)>& leaves_out = nullptr);

/// Throws unless floating-point tensors can be converted to this dtype.
void check_cast_target(std::optional<DType> dtype);

}  // namespace headrace::model
