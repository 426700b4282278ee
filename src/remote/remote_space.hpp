#pragma once

#include <memory>

#include "local_copy.hpp"
#include "object_space.hpp"
#include "settings.hpp"

namespace headrace {

/// HTTP, S3 and the hub, with the node's cache if the settings name one. `open_file` reads that.
/// It starts nothing until it is used.
std::shared_ptr<ObjectSpace> make_remote_space(const Settings& settings, OpenFile open_file);

}  // namespace headrace
