#pragma once

#include <memory>

#include "cache_folder.hpp"
#include "http_object.hpp"
#include "local_copy.hpp"

namespace headrace {

/// An object that is read from the node's cache as far as that holds it, and that fills the cache
/// with the rest as it passes. No failure of the cache fails a read. The object must be
/// cacheable.
///
/// Of the processes that want a range at one time, one fetches it and the others wait for that.
std::unique_ptr<Store> open_cached_store(std::unique_ptr<HttpObject> object, CacheFolder folder,
                                         OpenFile open_file);

}  // namespace headrace
