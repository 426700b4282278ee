// The Backend for files in the node's file system.
#pragma once

#include <memory>

#include "storage/backend.hpp"

namespace headrace::storage::local {

/// `open_file` opens the files. If it is empty, `open_file_store` does.
std::shared_ptr<Backend> make_local_backend(const node::Settings& settings, OpenFile open_file);

/// Adapts a local backend so that there may be more open stores than descriptors.
///
/// Once descriptors are scarce, a file that is opened as immutable stays open only while it is
/// among the few that the process used last. Such a store has no DMA, fails once its file is
/// renamed, and blocks while all of those few are in use.
std::shared_ptr<Backend> with_descriptor_limit(std::shared_ptr<Backend> local);

}  // namespace headrace::storage::local
