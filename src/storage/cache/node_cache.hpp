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

/// Whether the store is in the node's cache under a version that an edit in place can keep.
bool has_weak_copy(const Store& store);
/// Removes such a store's entry, after its bytes failed their checksums. The server may have given
/// damaged bytes, and may give repaired ones under the same version.
void discard_weak_copy(Store& store);

}  // namespace headrace::storage::cache
