// Reading parts of an open source in the background, for the Python package's iterator, groups of
// ranks and frameworks. None of it is public, and it may change.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/load.hpp"

namespace headrace::detail {

/// A box of a stored tensor, and the tensor that it becomes.
struct Cutout {
  TensorInfo result;
  std::vector<Slice> box;  ///< One for each dimension, with both its bounds.
};

struct Matched {
  std::vector<Cutout> cutouts;
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Cutouts on their way. Any thread may wait. Its destructor stops and drains them.
class Filling {
 public:
  struct State;
  explicit Filling(std::shared_ptr<State> state) : state_(std::move(state)) {}

  /// Whether `wait` would return or throw at once. It sleeps for at most that long.
  bool ends_within(std::chrono::milliseconds patience) const;
  void wait() const;
  /// Afterwards nothing is being written.
  void cancel() const;
  /// Waits for one new tensor. Each may be taken once.
  Tensor take(std::size_t cutout) const;

 private:
  std::shared_ptr<State> state_;
};

/// Any thread may use it. Its files stay open, and at one version, while it or a Filling lasts.
class OpenSource {
 public:
  /// The options `verify`, `require`, `engine` and `progress` apply to all that it reads.
  OpenSource(const Source& source, LoadOptions options);

  const std::vector<TensorInfo>& tensors() const;
  Metadata metadata() const;
  /// Equal for one source, and for copies of it if they have checksums.
  std::uint32_t fingerprint() const;
  Report report() const;

  /// What `load` would read with these options, and what `load_into` would. Both are in file order.
  std::vector<Cutout> select(const LoadOptions& options) const;
  Matched match(const std::map<std::string, Tensor>& targets, const LoadOptions& options,
                bool strict) const;

  /// As `load_into`, but the source may hold more, and must hold every target. The report is its
  /// own.
  Report fill(const std::map<std::string, Tensor>& targets, const LoadOptions& options) const;

  /// Into new tensors, by the options `device`, `allocator` and `stream`. No name comes twice.
  Filling start(const std::vector<Cutout>& cutouts, const LoadOptions& options) const;
  /// Into a target for each, which must outlast it.
  Filling start(const std::vector<Cutout>& cutouts, std::vector<Tensor> targets,
                Stream stream) const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace headrace::detail
