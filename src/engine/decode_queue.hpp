#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/pending_batch.hpp"
#include "engine/sizing.hpp"

namespace headrace::engine {

/// Gathers chunks of packed files into batches for a device. Thread-safe.
///
/// A GPU takes about as long for a batch of forty chunks as for one. So a batch starts only when it
/// is full or when one of its chunks is waited for. A *lane* is a stream with scratch memory, and
/// decodes one batch at a time.
class DecodeQueue {
 public:
  /// A chunk's two fences. They must be waited for in this order, and by different threads.
  struct Fences {
    /// The frames have left the slot. Waiting throws if they do not match their checksums.
    std::unique_ptr<device::Fence> copied;
    /// The pieces are filled. Waiting throws RouteUnavailable if the decoder rejects the batch.
    std::unique_ptr<device::Fence> decoded;
  };

  /// Lanes are allocated when chunks first need them, and are then kept.
  DecodeQueue(device::Device& device, const Sizing& sizing);

  /// Starts copying the frames in `read` to the device. Blocks while every lane is busy, so other
  /// threads must be waiting for the fences. Throws RouteUnavailable, and leaves `read` unchanged,
  /// if the CPU must decode the chunk instead.
  Fences start(const codec::FrameRun& run, const device::BufferView& read,
               std::vector<device::Piece> pieces);

 private:
  struct Lane {
    Region scratch;
    std::unique_ptr<device::DecodeLane> decoder;
  };

  const Lane& first_lane();
  void add_lane();
  std::shared_ptr<PendingBatch> open_batch(Codec codec);

  device::Device& device_;
  const std::uint64_t lane_size_;
  const std::size_t max_lanes_;

  std::mutex reserve_mutex_;  // guards open_; taken before mutex_
  std::weak_ptr<PendingBatch> open_;

  std::mutex mutex_;  // guards what follows
  std::condition_variable has_room_;
  std::deque<Lane> lanes_;
  std::vector<Lane*> idle_;
};

}  // namespace headrace::engine
