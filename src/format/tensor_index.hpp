// A TensorIndex says where each tensor of a model is stored. A Format parses one from a file, or a
// caller supplies one. Everything that reads tensors works from the index, whatever the format.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codec/frames.hpp"
#include "headrace/tensor.hpp"

namespace headrace::format {

/// Where one tensor is stored. Its elements are little-endian. Entries may share bytes, and so may
/// the elements of one entry.
struct IndexEntry {
  TensorInfo info;
  std::uint64_t offset = 0;  ///< Of element [0, 0, ...] in the file, in bytes.
  /// In bytes, one for each dimension. Empty means dense and row-major.
  std::vector<std::uint64_t> strides;
  /// The number of the file that holds the tensor. File 0 is the one that was parsed, and
  /// `TensorIndex::other_files` follow.
  std::size_t file = 0;
  /// For a tensor that cannot be read: the cause, such as "is sparse". The entry is then empty.
  std::string fault;
};

/// The entry of a tensor that cannot be read. It keeps the name, so that asking for it can fail.
inline IndexEntry unreadable_entry(std::string name, std::string fault) {
  return {.info = {std::move(name), DType::u8, {0}}, .fault = std::move(fault)};
}

/// The CRC32C of each block of each tensor of one file, in file order. A tensor's blocks start at
/// its first byte, and its last block may be short.
struct Checksums {
  std::uint64_t block_size = 0;
  std::vector<std::uint32_t> sums;

  std::uint64_t blocks_in(std::uint64_t bytes) const {
    return (bytes + block_size - 1) / block_size;
  }
};

/// The place of a file among the shards of a model that has no shard index, as in GGUF.
struct Split {
  std::uint64_t number = 0;  ///< From 0.
  std::uint64_t count = 0;

  bool operator==(const Split&) const = default;
};

/// Metadata values that take long to turn into text, such as a tokenizer, by their keys. The
/// functions read no file.
using LateMetadata = std::map<std::string, std::function<std::string()>>;

struct TensorIndex {
  std::vector<IndexEntry> entries;  ///< In any order.
  /// For a model that spans several files: their names, relative to the folder of file 0.
  std::vector<std::string> other_files;
  std::optional<std::map<std::string, std::string>> metadata;
  LateMetadata late_metadata;  ///< Its keys are in `metadata` too, with empty values.
  std::optional<Split> split;

  // The remaining members describe file 0, and only a safetensors file, packed or not, has them.
  // Its tensors are dense and lie end to end.

  std::optional<std::uint64_t> data_start;  ///< The offset of the first tensor.
  /// Set for a packed file. All offsets are then those of the file that it unpacks to.
  std::unique_ptr<const codec::Frames> frames;
  std::optional<Checksums> checksums;
  std::string digest;  ///< The header's. It is set together with `checksums`.
  /// Another program rewrote the file and kept the old checksums, so they are not used.
  bool has_stale_checksums = false;
};

/// Checks that an entry describes a tensor within a file of `file_size` bytes, and throws a format
/// error if not. Clears strides that are dense and row-major. Returns the bytes from the tensor's
/// first element to the end of its last.
Extent check_entry(IndexEntry& entry, std::uint64_t file_size, std::string_view file);

}  // namespace headrace::format
