// What `headrace cache` does: listing, filling and pruning the node's cache of remote objects. The
// shared engine's settings say where the cache is.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "headrace/load.hpp"
#include "tools/copy/copy.hpp"

namespace headrace::tools::copy {

struct CachedObject {
  std::string url;  ///< Empty if the cache's entry is damaged.
  std::uint64_t size = 0;
  std::uint64_t cached_bytes = 0;
  std::uint64_t disk_bytes = 0;
  double used_at = 0;  ///< In seconds since 1970.
  std::filesystem::path file;
};

struct CacheContents {
  std::string folder;                 ///< Empty if no cache is configured.
  std::uint64_t bound = 0;            ///< The cache's size limit, in bytes.
  std::vector<CachedObject> objects;  ///< The least recently used first.
};

CacheContents cache_contents();

/// Downloads a model's files, or any one object, into the cache. Throws unless all of it is then
/// cached. Every object stays open until the call returns.
CopyResult fill_cache(const Source& source, const CopyProgress& progress);

/// Removes objects until the cache is within `size`, or else within its bound, and returns them.
std::vector<CachedObject> prune_cache(std::optional<std::uint64_t> size);

}  // namespace headrace::tools::copy
