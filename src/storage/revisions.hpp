#pragma once

#include <vector>

#include "storage/backend.hpp"

namespace headrace::storage {

/// Backend::resolve for the sources of one job. Each branch is resolved once, so the locations that
/// name it get one commit even if the branch moves meanwhile.
std::vector<Location> resolve_together(std::vector<Location> locations, Backend& storage);

}  // namespace headrace::storage
