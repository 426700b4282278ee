#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "decode_flight.hpp"
#include "sizing.hpp"

namespace headrace {

/// Gathers chunks of packed files into batches for a device. Thread-safe.
///
/// A GPU takes about as long for a batch of forty chunks as for one. So a batch starts only when it
/// is full, or when a member is waited for: those that came meanwhile go with it.
class DecodeQueue {
 public:
  /// They are waited for in this order, and by different threads.
  struct Fences {
    /// The frames have left the slot. It throws if they do not match their checksums.
    std::unique_ptr<Fence> copied;
    /// The pieces are filled. It throws a Refusal if the decoder rejects the batch.
    std::unique_ptr<Fence> decoded;
  };

  /// It takes nothing from the device until a chunk comes, and keeps what it takes.
  DecodeQueue(Device& device, const Sizing& sizing);

  /// Starts copying the frames in `read` to the device. While every lane is busy it waits, so other
  /// threads must be waiting for the fences. It throws a Refusal where the CPU must decode the
  /// chunk instead, and then leaves `read` as it was.
  Fences start(const FrameRun& run, const Landing& read, std::vector<Piece> pieces);

 private:
  struct Lane {
    Region scratch;
    std::unique_ptr<DecodeLane> hardware;
  };

  const Lane& first_lane();
  void add_lane();
  std::shared_ptr<DecodeFlight> open_flight(Codec codec);

  Device& device_;
  const std::uint64_t lane_size_;
  const std::size_t most_lanes_;

  std::mutex booking_;  // guards the next, and is taken first
  std::weak_ptr<DecodeFlight> open_;

  std::mutex mutex_;  // guards what follows
  std::condition_variable has_room_;
  std::deque<Lane> lanes_;
  std::vector<Lane*> idle_;
};

}  // namespace headrace
