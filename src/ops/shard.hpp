#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checksums.hpp"
#include "headrace/load.hpp"
#include "store.hpp"

namespace headrace {

/// One opened safetensors file, with its header checked.
struct Shard {
  struct Entry {
    TensorInfo info;
    Extent extent;
    std::size_t first_sum = 0;
  };

  /// Unless `verify` is never, checksums that cannot be used are an error where it is always.
  Shard(std::unique_ptr<Store> opened, Verify verify, const Poll& poll);

  const std::string& name() const { return store->traits().name; }

  std::unique_ptr<Store> store;
  std::vector<Entry> entries;        ///< In file order.
  std::optional<Metadata> metadata;  ///< The user's.
  std::optional<Checksums> checksums;
  std::string digest;     ///< Set with the checksums.
  bool is_stale = false;  ///< It has checksums, but for another header.
};

std::string read_text(Store& store, std::uint64_t offset, std::uint64_t size);
/// As much as tells what a file is.
std::string read_start(Store& store);
/// An index or a manifest, whole.
std::string read_listing(Store& store);

}  // namespace headrace
