#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "arithmetic.hpp"
#include "handles.hpp"
#include "piece.hpp"

namespace headrace {

/// One version of one object in the node's cache; docs/formats.md has its layout. Any thread of any
/// process may use it.
///
/// A block counts only while its record matches it. So nothing is ever synced, and whatever a crash
/// leaves is at worst a miss.
class CacheEntry {
 public:
  static constexpr std::uint64_t block_size = 64 * KiB;

  struct Description {
    std::string url;
    std::uint64_t size = 0;
  };

  static std::uint64_t file_size_for(std::uint64_t object_size);
  /// While it is open it is in use, and is not removed. Unset if it is not there.
  static std::optional<CacheEntry> open(const std::filesystem::path& path,
                                        std::uint64_t object_size);
  /// As `open`, but it does not count as a use.
  static std::optional<CacheEntry> peek(const std::filesystem::path& path,
                                        std::uint64_t object_size);
  /// Makes it, or mends one that a crash left. The folder must be locked.
  static CacheEntry create(const std::filesystem::path& path, const Description& description);
  /// For a listing: what it is of, and how many of those bytes it holds.
  static std::pair<Description, std::uint64_t> examine(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  /// From the first to the last of the extent's blocks that it lacks. Empty if it has all.
  Extent missing(Extent extent) const;
  /// The numbers of the blocks that it has, in order.
  std::vector<std::uint64_t> held_blocks() const;
  /// Whether it has the block that these bytes lie within, and that holds other bytes.
  bool differs(std::uint64_t offset, std::span<const std::byte> bytes) const;
  /// These two take bytes from the start of a block, and pass over a last one that is not whole.
  /// `check` forgets the blocks that do not match.
  bool check(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void put(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void forget(Extent extent) const;
  /// Removes its name, unless that already leads to a newer entry. Those who have it open keep it.
  /// The folder must be locked. False on failure.
  bool unlink() const;

  /// Tells other users of the entry that this one is fetching the extent. False if one of them is.
  /// A claim ends with its process.
  bool try_claim(Extent extent) const;
  void release(Extent extent) const;

 private:
  CacheEntry(std::filesystem::path path, Descriptor file, std::uint64_t object_size);

  std::uint64_t record_for(std::uint64_t block, std::uint32_t crc) const;
  bool is_record(std::uint64_t block, std::uint64_t record) const;
  std::vector<std::uint64_t> records_of(std::uint64_t offset,
                                        std::span<const std::byte> bytes) const;
  std::vector<std::uint64_t> read_records(std::uint64_t first, std::uint64_t count) const;
  std::uint64_t place_of_record(std::uint64_t block) const;
  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;

  std::filesystem::path path_;
  Descriptor file_;
  std::uint64_t size_;
  std::uint32_t salt_;
};

}  // namespace headrace
