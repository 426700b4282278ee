// Writing a packed file: a safetensors file whose data is compressed in frames. Consecutive frames
// are read, compressed and written together, as a batch.
#pragma once

#include <deque>
#include <functional>

#include "checkpoint/writer.hpp"
#include "codec/framing.hpp"
#include "engine/transfer.hpp"

namespace headrace::checkpoint {

/// The transfers that bring one batch's uncompressed bytes into host memory.
struct PackReads {
  /// Keeps a store alive that only these transfers use. May be null.
  std::unique_ptr<storage::Store> store;
  std::deque<engine::Transfer> transfers;
};

/// The safetensors file to pack, which need not exist on any storage.
struct PackSource {
  codec::Framing framing;
  /// Starts to fill a buffer with its range of the file. The ranges come in order, and no element
  /// is split between two.
  std::function<void(const device::BufferView&, PackReads&)> start_read;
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
