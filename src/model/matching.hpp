// Matching a model's tensors with targets: the caller's own tensors, which a job fills in place.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/selection.hpp"

namespace headrace::model {

/// Which names may be only in the model, or only among the targets.
enum class AllowedMismatch : std::uint8_t {
  none,
  unexpected,  ///< The model may hold more than the targets.
  any,         ///< Either side may, but some name must match.
};

/// The items to read to one device, and a target for each.
struct DeviceTargets {
  DeviceId device;
  Selection selection;
  std::vector<Tensor> targets;
};

struct Matching {
  std::map<int, DeviceTargets> by_device;  ///< By the device's ordinal.
  std::vector<std::string> missing;        ///< Targets that nothing fills.
  std::vector<std::string> unexpected;     ///< Selected tensors that have no target.
  std::uint64_t compared_bytes = 0;  ///< Read from storage to compare the tensors of tied targets.
};

/// Throws if the names, shapes or dtypes do not fit, if no name matches, or if targets that share
/// memory would get different values. It writes to no target.
Matching match_targets(const ModelReader& model, const std::map<std::string, Tensor>& targets,
                       const LoadOptions& options, AllowedMismatch allowed);

/// Throws unless a selected tensor has the target's shape, and a dtype that converts to its.
void check_fit(const ModelReader& model, const TensorInfo& selected, const Tensor& target);

/// Stored elements, and the target that they fit. The target is not empty.
struct Assignment {
  Subtensor subtensor;
  const Tensor* target = nullptr;
};

/// Throws unless, wherever targets share memory, their tensors would write the same bytes there.
/// It writes to no target. Unless checksums show them to be equal, such tensors are read to the
/// host, a few MiB at a time. Returns the number of bytes that this read from storage.
std::uint64_t check_shared_memory(const ModelReader& model,
                                  std::span<const Assignment> assignments);

}  // namespace headrace::model
