#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "cache_entry.hpp"
#include "store.hpp"

namespace headrace {

using OpenFile = std::function<std::unique_ptr<Store>(const std::filesystem::path&, Opening)>;

/// Reads what a cache entry holds, by the routes of a file, and checks every block. Thread-safe.
/// All that goes wrong is a Refusal, after which the entry lacks the bytes in question.
class LocalCopy {
 public:
  LocalCopy(CacheEntry entry, const StoreTraits& object, const OpenFile& open_file);

  const CacheEntry& entry() const { return entry_; }
  Store& file() const { return *file_; }

  /// Any bytes, through the page cache.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  /// An access to whole blocks, as the file is to get it.
  Access whole(Access access) const;
  /// After that has ended, with this failure or none.
  void check(const Access& access, const std::exception_ptr& failure) const;

 private:
  void read_blocks(std::uint64_t offset, std::span<std::byte> out) const;
  void read_within_block(std::uint64_t offset, std::span<std::byte> out) const;

  const CacheEntry entry_;
  const StoreTraits& object_;
  const std::unique_ptr<Store> file_;
  const std::uint64_t serial_;
};

}  // namespace headrace
