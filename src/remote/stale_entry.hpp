#pragma once

#include <filesystem>

#include "cache_folder.hpp"
#include "http_object.hpp"

namespace headrace {

/// Guards against a server that gives new bytes under an old ETag. Compares the cache entry at
/// `path` with the object's first bytes and, if the ETag may be made of date and size, with samples
/// from the server. An entry that differs is removed. Returns false if it cannot be removed.
bool remove_if_stale(const CacheFolder& folder, const std::filesystem::path& path,
                     HttpObject& object);

}  // namespace headrace
