// DescriptorCache: keeps the most recently used files open, so that a job can read more files than
// the process has descriptors. node/system.hpp says how many each user of it may take.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "storage/backend.hpp"

namespace headrace::storage {

/// An evicted file is closed once its last Handle is dropped. Not thread-safe.
template <class Key, class File>
class DescriptorCache {
 public:
  using Handle = std::shared_ptr<File>;

  explicit DescriptorCache(std::size_t capacity = 0) : capacity_(capacity) {}

  std::size_t capacity() const { return capacity_; }
  void set_capacity(std::size_t capacity) { capacity_ = capacity; }
  bool has_room(std::size_t count) const { return entries_.size() + count <= capacity_; }

  /// The file, which becomes the most recently used. Null if it is not in the cache.
  Handle find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.end(), entries_, found->second);
    return found->second->second;
  }

  /// Adds a file that is not in the cache. The caller makes room first.
  void insert(const Key& key, Handle file) {
    index_[key] = entries_.emplace(entries_.end(), key, std::move(file));
  }

  void erase(const Key& key) {
    if (const auto node = index_.extract(key)) entries_.erase(node.mapped());
  }

  /// Removes and returns the least recently used file that `can_close` accepts. Null if none.
  Handle evict(const auto& can_close) {
    for (const auto& [key, file] : entries_) {
      if (!can_close(*file)) continue;
      Handle evicted = file;
      erase(key);
      return evicted;
    }
    return nullptr;
  }

  /// The file for each of the keys, which must differ. Missing ones are opened with `open(key)`,
  /// after older ones have been evicted, and in parallel if they are remote.
  std::vector<Handle> find_or_open(std::span<const Key> keys, bool are_remote, const auto& open) {
    std::vector<Handle> files(keys.size());
    std::vector<std::size_t> missing;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      files[i] = find(keys[i]);
      if (!files[i]) missing.push_back(i);
    }
    while (!has_room(missing.size()) && evict([](const File&) { return true; })) {
    }
    for_each_file(are_remote && missing.size() > 1, missing.size(),
                  [&](std::size_t n) { files[missing[n]] = open(keys[missing[n]]); });
    for (const std::size_t i : missing) insert(keys[i], files[i]);
    return files;
  }

 private:
  using Entries = std::list<std::pair<Key, Handle>>;

  std::size_t capacity_;
  Entries entries_;  // the least recently used first
  std::unordered_map<Key, typename Entries::iterator> index_;
};

}  // namespace headrace::storage
