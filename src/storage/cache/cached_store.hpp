// The node's cache: a folder that keeps downloaded objects for all processes of the node.
#pragma once

#include <memory>

#include "storage/backend.hpp"

namespace headrace::storage::cache {

/// Adapts a remote backend so that its stores read from the node's cache what that has, and add
/// the rest as it is downloaded. Returns `remote` itself if the settings name no cache.
///
/// Only objects with a RemoteStore::cache_key are cached. No failure of the cache fails a read. If
/// several processes want a range at one time, one downloads it and the others wait.
std::shared_ptr<Backend> with_node_cache(std::shared_ptr<Backend> remote,
                                         const BackendContext& context);

}  // namespace headrace::storage::cache
