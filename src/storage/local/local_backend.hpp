// The Backend for files in the node's file system.
#pragma once

#include <memory>

#include "storage/backend.hpp"

namespace headrace::storage::local {

/// `open_file` opens the files. If it is empty, `open_file_store` does.
std::shared_ptr<Backend> make_local_backend(const node::Settings& settings, OpenFile open_file);

/// Opens a file as immutable, in such a way that there may be more open stores than descriptors.
///
/// Once descriptors are scarce, the file stays open only while it is among the few that the process
/// used last. Such a store has no DMA, fails once its file is renamed, and blocks while all of
/// those few are in use.
std::unique_ptr<Store> open_within_descriptor_limit(const OpenFile& open_file,
                                                    const Location& file);

}  // namespace headrace::storage::local
