// What `headrace cp` and `headrace cache` do, with the shared engine. It may change in any release.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "headrace/load.hpp"

namespace headrace::detail {

using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

bool names_url(const std::filesystem::path& location);
/// The location with a leading "~" expanded.
std::filesystem::path with_home(const std::filesystem::path& location);
/// A web address keeps its query.
std::filesystem::path path_inside(const std::filesystem::path& folder, std::string_view name);
/// With no secret that a URL may hold.
std::string name_to_show(const std::filesystem::path& location);

struct Copied {
  Report report;
  std::size_t files = 0;
};

/// Copies a file, or all that is in a folder. An interrupted copy leaves a model all old, all new
/// or refused by loaders. The progress is of one file at a time.
Copied copy(const std::filesystem::path& source, const std::filesystem::path& destination,
            const Progress& progress);

struct CachedObject {
  std::string url;  ///< Empty where the entry is damaged.
  std::uint64_t size = 0;
  std::uint64_t cached_bytes = 0;
  std::uint64_t disk_bytes = 0;
  double used_at = 0;  ///< In seconds since 1970.
  std::filesystem::path file;
};

struct CacheContents {
  std::string folder;  ///< Empty where there is no cache.
  std::uint64_t bound = 0;
  std::vector<CachedObject> objects;  ///< The least recently used first.
};

CacheContents cache_contents();
/// Brings a model's files, or any one object, into the cache. Throws unless all is then there.
/// It holds every object open to the end.
Copied fill_cache(const Source& source, const Progress& progress);
/// Down to that size, or else to the cache's bound. Gives what it removed.
std::vector<CachedObject> prune_cache(std::optional<std::uint64_t> size);

}  // namespace headrace::detail
