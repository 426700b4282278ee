// Writing a packed file: a safetensors file whose data is compressed in frames. Consecutive frames
// are read, compressed and written together, as a batch.
#pragma once

#include <functional>

#include "checkpoint/writer.hpp"
#include "codec/framing.hpp"
#include "engine/host_ring.hpp"
#include "engine/piece_iterator.hpp"

namespace headrace::checkpoint {

/// The frames [first, end), whose tensors all lie on one GPU.
struct GpuFrames {
  std::size_t first = 0;
  std::size_t end = 0;
  engine::Pipeline* gpu = nullptr;
  engine::PieceIterator* pieces = nullptr;  ///< Is at the first frame when that frame's turn comes.
};

/// The safetensors file to pack, which need not exist on any storage.
struct PackSource {
  codec::Framing framing;
  /// Starts the batch's transfers that fill a view with its range of the file, but for frames that
  /// are encoded already. The ranges come in order, and no element is split between two.
  std::function<void(const device::BufferView&, engine::RingBatch&)> start_read;
  /// Returns all the bytes before the tensors. It is called after the tensors have been read.
  std::function<std::string()> header;
  bool is_remote = false;
  /// The frames that a GPU could encode, in order.
  std::vector<GpuFrames> on_gpus;
  /// By frame, the encoded form that a snapshot holds, or null. Empty if there are none.
  std::vector<const EncodedFrame*> encoded;
};

/// Packs `source` into a new store, which the caller syncs, and returns the packed size. Reading,
/// encoding and writing overlap. The CPU encodes on the engine's number of threads, in buffers
/// within the pinned budget.
std::uint64_t write_packed(const PackSource& source, storage::Store& store,
                           const WriteContext& context);

}  // namespace headrace::checkpoint
