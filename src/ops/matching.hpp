// Which of a model's tensors fills which of a caller's.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "selection.hpp"

namespace headrace {

/// Which names may be on only one side.
enum class Leeway : std::uint8_t { none, unexpected, any };

/// Parts, and a target for each.
struct Share {
  DeviceId device;
  Selection selection;
  std::vector<Tensor> targets;
};

struct Matching {
  std::map<int, Share> by_device;
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  std::uint64_t compared_bytes = 0;  ///< Read from storage to compare the tensors of tied targets.
};

/// Throws where the names, shapes or dtypes do not fit, where no name matches, and where targets
/// that share memory would get different values. It writes to no target.
Matching match_targets(const Model& model, const std::map<std::string, Tensor>& targets,
                       const LoadOptions& options, Leeway leeway);

/// Throws unless the part can fill the target.
void check_fit(const Model& model, const TensorInfo& part, const Tensor& target);

}  // namespace headrace
