// The node's cache: a folder that keeps downloaded objects for all processes of the node.
#pragma once

#include <memory>

#include "storage/backend.hpp"
#include "storage/cache/cache_folder.hpp"

namespace headrace::storage::cache {

/// Wraps a remote store in a CachedStore whose entry is in the node's cache. An object without a
/// RemoteStore::cache_key is returned as it is.
std::unique_ptr<Store> with_node_cache(std::unique_ptr<Store> object, const CacheFolder& folder,
                                       const BackendContext& context);

}  // namespace headrace::storage::cache
