#pragma once

#include <cstdint>

#include "headrace/load.hpp"
#include "model.hpp"

namespace headrace {

/// Which names may be on only one side.
enum class Leeway : std::uint8_t { none, unexpected, any };

/// load_into, from a model that is open.
Report fill_targets(const std::map<std::string, Tensor>& targets, const Model& model, Tally& tally,
                    const LoadOptions& options, Leeway leeway);

}  // namespace headrace
