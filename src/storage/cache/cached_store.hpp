// The node's cache: a folder that keeps downloaded objects for all processes of the node.
#pragma once

#include <memory>

#include "storage/backend.hpp"
#include "storage/cache/cache_folder.hpp"

namespace headrace::storage::cache {

/// Wraps a remote store so that it reads from the node's cache what that has, and adds the rest as
/// it is downloaded.
///
/// Only objects with a RemoteStore::cache_key are cached. No failure of the cache fails a read. If
/// several processes want a range at one time, one downloads it and the others wait.
std::unique_ptr<Store> with_node_cache(std::unique_ptr<Store> object, const CacheFolder& folder,
                                       const BackendContext& context);

}  // namespace headrace::storage::cache
