#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "decode_batch.hpp"
#include "sizing.hpp"

namespace headrace {

/// Gathers chunks of packed files into batches for a device. Thread-safe.
///
/// A GPU decodes a batch's planes side by side, and one chunk has too few to keep it busy. So a
/// batch starts only when it is full, or when the fence of a member is waited for: those that came
/// meanwhile go with it.
class DecodeQueue {
 public:
  /// It takes nothing from the device until a chunk comes, and keeps what it takes.
  DecodeQueue(Device& device, const Sizing& sizing);

  /// Checks the frames in `read`, and queues their delivery. While every lane is busy it waits, so
  /// another thread must be waiting for the fences. This and the fence throw a Refusal where the
  /// CPU must decode the chunk instead, and then leave `read` as it was.
  std::unique_ptr<Fence> start(const FrameRun& run, const Landing& read,
                               std::span<const Piece> pieces);

 private:
  struct Lane {
    Region scratch;
    std::unique_ptr<DecodeLane> hardware;
  };
  class Flight;
  class Ticket;

  const Lane& first_lane();
  void add_lane();
  Lane* take_lane();
  void close(const Flight& flight);
  void give_back(Lane& lane);

  Device& device_;
  const std::uint64_t lane_size_;
  const std::size_t most_lanes_;

  std::mutex mutex_;  // guards what follows
  std::condition_variable has_room_;
  std::deque<Lane> lanes_;
  std::vector<Lane*> idle_;
  std::shared_ptr<Flight> open_;  // takes new members
};

}  // namespace headrace
