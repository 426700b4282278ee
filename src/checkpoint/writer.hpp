// Writing tensors into safetensors files through the pipeline. commit.hpp publishes the files.
#pragma once

#include <functional>
#include <future>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/save_tensor.hpp"
#include "engine/runtime.hpp"
#include "format/names.hpp"
#include "headrace/codec.hpp"

namespace headrace::checkpoint {

/// Consecutive bytes of a tensor, in host memory.
struct FedBytes {
  std::size_t tensor = 0;    ///< An index into the tensors that the feed was given.
  std::uint64_t offset = 0;  ///< Within the tensor.
  Region memory;             ///< Not empty.
};

/// Supplies the tensors of one file when they do not fit in memory together. It calls `write` with
/// successive batches of their bytes, in order. A batch is written while the next one is made.
using TensorFeed = std::function<void(std::span<const SaveTensor* const> tensors,
                                      const std::function<void(std::vector<FedBytes>)>& write)>;

/// The settings that all the writes of one save or copy share, and for a conversion its source.
struct WriteContext {
  Runtime& runtime;
  engine::ReportBuilder& report_builder;
  std::optional<Route> require;
  /// If set, no tensor is read before the work queued on this stream has ended.
  std::optional<Stream> stream;
  /// If set, the files are packed with this codec.
  std::optional<Codec> codec;
  /// If set, it is called once the caller's own memory has all been read.
  std::function<void()> on_sources_read;
  /// If set, it supplies the bytes, and the tensors' pieces are not read. `codec` must be unset.
  TensorFeed feed;
  /// The stages of the snapshot that holds all the tensors, if its copies may still be under way.
  std::span<const std::shared_future<void>> stages;

  storage::Backend& storage() const { return runtime.storage(); }
  /// The file name of a shard that an index or a manifest lists as `listed`.
  std::string file_name(const std::string& listed) const {
    return codec ? format::packed_name(listed) : listed;
  }
};

/// A safetensors file to write.
struct NewShard {
  storage::Location location;
  std::vector<const SaveTensor*> tensors;  ///< `write_shards` sorts them into file order.
  Metadata metadata;
  std::string digest;  ///< The header's digest, which `write_shards` sets.
  /// If set, the file is written to the memory that this returns for its size, not to `location`.
  std::function<std::span<std::byte>(std::uint64_t size)> allocate;
  /// The file gets no checksums, and its tensors stay in the order given.
  bool is_bare = false;
};

/// Creates the files, writes them with their checksums, and syncs them. Up to 32 files, or 8
/// uploads, are open at once and share one Transfer for each device. The devices compute the
/// checksums as the tensors move, so each header is written last.
void write_shards(std::span<NewShard> shards, const WriteContext& context);

}  // namespace headrace::checkpoint
