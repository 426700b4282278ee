#include "stale_entry.hpp"

#include <algorithm>
#include <atomic>

namespace headrace {
namespace {

constexpr std::uint64_t block_size = CacheEntry::block_size;
constexpr std::size_t most_samples = 32;
constexpr std::uint64_t sample_size = 4 * KiB;

bool has_same_beginning(const CacheEntry& entry, const std::string& beginning) {
  const auto bytes = std::as_bytes(std::span(beginning));
  for (std::uint64_t at = 0; at < bytes.size(); at += block_size) {
    if (entry.differs(at, bytes.subspan(at, std::min(block_size, bytes.size() - at)))) return false;
  }
  return true;
}

// The samples are the ends of blocks, evenly spread over those that the entry holds.
bool has_same_samples(const CacheEntry& entry, HttpObject& object) {
  const std::vector<std::uint64_t> blocks = entry.held_blocks();
  const std::size_t count = std::min(most_samples, blocks.size());
  std::atomic<bool> is_same = true;
  side_by_side(count, [&](std::size_t i) {
    const std::uint64_t start = blocks[(i + 1) * blocks.size() / count - 1] * block_size;
    const std::uint64_t end = std::min(start + block_size, object.size());
    std::vector<std::byte> sample(std::min(sample_size, end - start));
    object.fetch(end - sample.size(), sample);
    if (entry.differs(end - sample.size(), sample)) is_same = false;
  });
  return is_same;
}

}  // namespace

bool remove_if_stale(const CacheFolder& folder, const std::filesystem::path& path,
                     HttpObject& object) {
  const auto entry = CacheEntry::peek(path, object.size());
  if (!entry) return true;
  const bool is_current = has_same_beginning(*entry, object.beginning()) &&
                          (!object.has_dated_tag() || has_same_samples(*entry, object));
  return is_current || folder.remove(*entry);
}

}  // namespace headrace
