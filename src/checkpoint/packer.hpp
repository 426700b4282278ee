// Writing a packed file: a safetensors file whose data is compressed in frames. Consecutive frames
// are read, compressed and written together, as a batch.
#pragma once

#include <functional>

#include "checkpoint/writer.hpp"
#include "codec/framing.hpp"
#include "engine/host_ring.hpp"

namespace headrace::checkpoint {

/// The safetensors file to pack, which need not exist on any storage.
struct PackSource {
  codec::Framing framing;
  /// Starts the batch's transfers that fill a view with its range of the file. The ranges come in
  /// order, and no element is split between two.
  std::function<void(const device::BufferView&, engine::RingBatch&)> start_read;
  /// Returns all the bytes before the tensors. It is called after the tensors have been read.
  std::function<std::string()> header;
  bool is_remote = false;
};

/// Packs `source` into a new store, which the caller syncs, and returns the packed size. Reading,
/// compressing on the engine's number of threads and writing overlap, in buffers within the pinned
/// budget. The report counts uncompressed bytes as `bytes`, and the frames' as `storage_bytes`.
std::uint64_t write_packed(const PackSource& source, Codec codec, storage::Store& store,
                           const WriteContext& context);

}  // namespace headrace::checkpoint
