// A shard is one opened file that holds tensors, in any format, with its index checked.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "format/safetensors/safetensors.hpp"
#include "headrace/load.hpp"
#include "storage/backend.hpp"

namespace headrace::model {

struct Shard {
  struct Entry {
    TensorInfo info;
    /// From the tensor's first element to the end of its last. In a packed file, it is an extent of
    /// the file that this unpacks to.
    Extent extent;
    std::size_t first_sum = 0;  ///< The index of its first block in `checksums->sums`.
    /// In bytes. Empty if the tensor is dense and row-major, as it is wherever there are checksums.
    std::vector<std::uint64_t> strides;
  };

  /// Parses a file that has all its tensors itself. A damaged header is an error unless `verify` is
  /// never. Absent or stale checksums are an error if it is always.
  Shard(std::unique_ptr<storage::Store> opened, Verify verify);
  /// Takes an index whose entries are all of this file. Throws if one lies outside the file.
  Shard(std::unique_ptr<storage::Store> opened, format::TensorIndex index, Verify verify);

  const std::string& name() const { return store->traits().name; }
  /// Whether reads are verified, by the checksums of either the frames or the tensors.
  bool is_checked() const { return checksums || (frames && !is_stale); }
  /// Whether reads need a ChecksumVerifier. In a packed file, each frame has its own checksum.
  bool needs_checks() const { return checksums && !frames; }
  /// What a report says of a shard that `is_stale`.
  Reason stale_reason() const;
  /// How the codec would cut the file into frames. Throws unless it is safetensors or packed.
  codec::Framing framing(Codec codec) const;

  std::unique_ptr<storage::Store> store;
  std::unique_ptr<const codec::Frames> frames;  ///< Null unless the file is packed.
  std::optional<std::uint64_t> data_start;      ///< Unset unless it is safetensors or packed.
  std::vector<Entry> entries;                   ///< In file order.
  std::map<std::string, std::string> faults;    ///< By name, why an entry cannot be read.
  std::optional<Metadata> metadata;             ///< The user's entries only.
  format::LateMetadata late_metadata;
  std::optional<format::Checksums> checksums;
  std::string digest;     ///< The header's. It is set together with `checksums`.
  bool is_stale = false;  ///< Another program rewrote the file, and kept the old checksums.

 private:
  void adopt(format::TensorIndex index, Verify verify);
};

/// Throws the error for a tensor that was asked for, and has a format::IndexEntry::fault.
[[noreturn]] void fail_unreadable(std::string_view file, std::string_view tensor,
                                  std::string_view fault);

/// These read small amounts on the calling thread, without the pipeline.
std::string read_text(storage::Store& store, std::uint64_t offset, std::uint64_t size);
/// The first `sniff_size` bytes, or all of a shorter file.
std::string read_start(storage::Store& store);
/// All of a shard index, a manifest or a config. Throws if it is larger than those may be.
std::string read_listing(storage::Store& store);
std::string read_listing(const storage::Location& file, storage::Backend& storage);
/// The header of a safetensors file, packed or not.
format::safetensors::FileHeader read_file_header(storage::Store& store);

/// A store as a parser sees it. `start` is from `read_start`; both must outlive the result.
format::FileProbe probe_of(storage::Store& store, std::string_view start);
/// Parses a file of any model format. `start` is from `read_start`.
format::TensorIndex read_tensor_index(storage::Store& store, std::string_view start, Verify verify);

}  // namespace headrace::model
