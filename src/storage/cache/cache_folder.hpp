#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include "node/settings.hpp"
#include "storage/cache/cache_entry.hpp"

namespace headrace::storage::cache {

/// The device that a file is on, or will be on.
std::uint64_t drive_for(const std::filesystem::path& path);
/// How many more bytes a cache may write in a folder. Some of the free space is left for others.
std::uint64_t space_to_fill(const std::filesystem::path& folder);

/// The folder of the node's cache, which keeps its entries within a bound on their total size.
/// Any thread of any process may use it.
class CacheFolder {
 public:
  struct File {
    std::filesystem::path path;
    std::uint64_t on_disk = 0;
    std::uint64_t when_full = 0;
    double used_at = 0;  ///< In seconds since 1970.
  };

  /// The settings must name a folder, which need not exist.
  explicit CacheFolder(const node::Settings& settings);

  /// The path of the entry for a key. The name is a digest, so it reveals nothing of the key.
  std::filesystem::path path_for(std::string_view key) const;
  std::uint64_t bound() const;
  /// The entries' files, the least recently used first.
  std::vector<File> files() const;

  /// Opens or makes an entry, after making room for all of it. Throws if there is no room.
  CacheEntry admit(const std::filesystem::path& path,
                   const CacheEntry::Description& description) const;
  /// Removes an entry, even one that is in use. False if the folder cannot be changed.
  bool remove(const CacheEntry& entry) const;
  /// Removes entries that are not in use until the rest fit in `size`. Returns those removed.
  std::vector<File> prune(std::uint64_t size) const;

 private:
  Descriptor lock() const;

  const std::filesystem::path path_;
  const std::uint64_t bound_;
};

}  // namespace headrace::storage::cache
