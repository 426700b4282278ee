#pragma once

#include "headrace/load.hpp"
#include "matching.hpp"

namespace headrace {

/// load_into, from a model that is open.
Report fill_targets(const std::map<std::string, Tensor>& targets, const Model& model, Tally& tally,
                    const LoadOptions& options, Leeway leeway);

}  // namespace headrace
