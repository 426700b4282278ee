#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "util/arithmetic.hpp"
#include "util/extent.hpp"
#include "util/handles.hpp"

namespace headrace::storage::cache {

/// One version of one object in a cache; docs/formats.md has its layout. Any thread of any process
/// may use it.
///
/// The object is stored in *blocks*, each with a *record* that holds its checksum. A block counts
/// only while its record matches it. So nothing is ever synced, and a crash causes at worst a miss.
class CacheEntry {
 public:
  static constexpr std::uint64_t block_size = 64 * KiB;

  struct Description {
    std::string url;
    std::uint64_t size = 0;
  };

  static std::uint64_t file_size_for(std::uint64_t object_size);
  /// Unset if there is no such entry. An open entry is *in use*, and is not evicted.
  static std::optional<CacheEntry> open(const std::filesystem::path& path,
                                        std::uint64_t object_size);
  /// Like `open`, but does not update the time of last use.
  static std::optional<CacheEntry> peek(const std::filesystem::path& path,
                                        std::uint64_t object_size);
  /// Creates the entry, or repairs one that a crash left. The cache folder must be locked.
  static CacheEntry create(const std::filesystem::path& path, const Description& description);
  /// Opens an entry whose records are in a second file, so that its first file, once complete, is
  /// a plain copy of the object. Unless `creates`, it is unset if there is no such entry.
  static std::optional<CacheEntry> open_split(const std::filesystem::path& path,
                                              const std::filesystem::path& records,
                                              std::uint64_t object_size, bool creates);
  /// For a listing: the entry's object, and how many of its bytes the entry holds.
  static std::pair<Description, std::uint64_t> examine(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  /// The span from the first to the last missing block of the extent. Empty if none is missing.
  Extent missing(Extent extent) const;
  /// The numbers of the blocks that the entry holds, in order.
  std::vector<std::uint64_t> held_blocks() const;
  /// Whether the entry holds other bytes at this offset. They must lie within one block.
  bool differs(std::uint64_t offset, std::span<const std::byte> bytes) const;
  /// `check` and `put` take bytes from the start of a block, and ignore a partial last block.
  /// `check` returns whether all blocks match their records, and forgets those that do not.
  bool check(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void put(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void forget(Extent extent) const;
  /// Reads whole blocks. Returns false unless the entry holds them all, undamaged.
  bool read(std::uint64_t offset, std::span<std::byte> out) const;
  /// Makes the entry's bytes durable, and renames its file. Those who have it open keep it. Returns
  /// false if another user of the entry does that, or the entry was removed.
  bool move_to(const std::filesystem::path& target) const;
  /// Unlinks the entry, unless its name already leads to a newer one. Those who have it open keep
  /// it. The cache folder must be locked. Returns false on failure.
  bool unlink() const;

  /// Tells other users of the entry that this one is downloading the extent. Returns false if one
  /// of them already is. A claim ends at `release`, or with its process.
  bool try_claim(Extent extent) const;
  void release(Extent extent) const;

 private:
  CacheEntry(std::filesystem::path path, Descriptor file, std::uint64_t object_size);

  std::uint64_t record_for(std::uint64_t block, std::uint32_t crc) const;
  bool is_record(std::uint64_t block, std::uint64_t record) const;
  std::vector<std::uint64_t> records_of(std::uint64_t offset,
                                        std::span<const std::byte> bytes) const;
  std::vector<std::uint64_t> read_records(std::uint64_t first, std::uint64_t count) const;
  std::uint64_t record_offset(std::uint64_t block) const;
  const Descriptor& records_file() const { return split_records_ ? split_records_ : file_; }
  void write(const Descriptor& file, std::uint64_t offset, std::span<const std::byte> bytes) const;

  std::filesystem::path path_;
  Descriptor file_;
  Descriptor split_records_;  // unset if the records follow the blocks in file_
  std::uint64_t size_;
  std::uint32_t salt_;
};

}  // namespace headrace::storage::cache
