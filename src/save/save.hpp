#pragma once

#include "launch.hpp"

namespace headrace {

/// What replaces the file or the sharded model at an anchored path. Throws for bad options.
Publish model_publisher(const std::filesystem::path& path, const SaveOptions& options);

}  // namespace headrace
