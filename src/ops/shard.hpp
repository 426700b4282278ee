#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checksums.hpp"
#include "front.hpp"
#include "headrace/load.hpp"
#include "store.hpp"

namespace headrace {

/// One opened safetensors file, with its header checked. If it is packed, its extents are those
/// of the original.
struct Shard {
  struct Entry {
    TensorInfo info;
    Extent extent;
    std::size_t first_sum = 0;
  };

  /// A damaged header is an error unless `verify` is never. Absent or stale checksums are an error
  /// if it is always.
  Shard(std::unique_ptr<Store> opened, Verify verify, const Poll& poll);

  const std::string& name() const { return store->traits().name; }
  /// Whether a read of it is checked, by its frames' checksums or else by its own.
  bool is_checked() const { return checksums || (frames && !is_stale); }
  /// Whether its reads need a Check. A frame's own checksum does for its bytes.
  bool needs_checks() const { return checksums && !frames; }
  /// What a report says of one that is stale.
  Reason staleness() const;
  /// How it is cut into frames, or would be.
  Framing framing() const;

  std::unique_ptr<Store> store;
  std::unique_ptr<const Frames> frames;  ///< Null unless it is packed.
  std::uint64_t data_start = 0;
  std::vector<Entry> entries;        ///< In file order.
  std::optional<Metadata> metadata;  ///< The user's.
  std::optional<Checksums> checksums;
  std::string digest;     ///< Set with the checksums.
  bool is_stale = false;  ///< Another program rewrote it, and kept the old checksums.
};

std::string read_text(Store& store, std::uint64_t offset, std::uint64_t size);
/// As much as tells what a file is.
std::string read_start(Store& store);
Front read_front(Store& store, const Poll& poll);
/// An index or a manifest, whole.
std::string read_listing(Store& store);

}  // namespace headrace
