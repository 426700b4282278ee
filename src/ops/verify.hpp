#pragma once

#include "headrace/load.hpp"
#include "model.hpp"

namespace headrace {

/// Reads all of a model that has checksums, on the host, and keeps none of it.
Report verify_model(const Model& model, Runtime& runtime, const LoadOptions& options);

}  // namespace headrace
