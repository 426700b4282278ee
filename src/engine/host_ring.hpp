// A Transfer has a store at one end and memory at the other. A job with a store at both ends, or
// with CPU work between a device and a store, joins two transfers through a HostRing.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>

#include "device/staging_memory.hpp"
#include "engine/runtime.hpp"
#include "engine/transfer.hpp"

namespace headrace::engine {

/// One buffer's worth of a job, on its way through the stages.
struct RingBatch {
  /// Starts a transfer that belongs to the current stage. See Transfer for the arguments.
  void start(Pipeline& pipeline, ReportBuilder& report_builder, const TransferConfig& config,
             storage::Store& store, std::span<const device::Piece> pieces,
             const codec::Frames* frames = nullptr);

  std::size_t number = 0;
  std::span<std::byte> buffer;
  /// Keeps a store alive that only this batch's transfers use. May be null.
  std::unique_ptr<storage::Store> own_store;
  std::deque<Transfer> transfers;
  std::future<void> transformed;
};

/// What a job does with each batch. A stage begins once the work of the stage before has ended. All
/// but `read` may be empty. All but `transform` are called in the batches' order, on the thread
/// that runs the ring.
struct RingStages {
  using Stage = std::function<void(RingBatch&)>;

  Stage read;       ///< Starts the transfers that fill the buffer.
  Stage transform;  ///< Changes the buffer. It runs on as many threads as the engine has.
  Stage write;      ///< Starts the transfers that empty the buffer.
  Stage finish;     ///< Is called before the buffer is used again.
  /// A server needs many requests in flight, so its stage gets all the spare buffers.
  bool reads_remote = false;
  bool writes_remote = false;
};

/// Equal buffers in host memory, within the engine's pinned budget. One run reuses the memory of
/// the run before.
class HostRing {
 public:
  /// A buffer is no larger than `max_buffer_size`, or than a slot.
  explicit HostRing(Runtime& runtime, std::uint64_t max_buffer_size = UINT64_MAX);

  /// The pipeline for host memory, which the buffers are.
  Pipeline& pipeline() const { return pipeline_; }
  std::uint64_t buffer_size() const { return buffer_size_; }

  /// Takes `count` batches through the stages, which overlap. It can be cancelled. When it returns
  /// or throws, no stage is still at work.
  void run(std::size_t count, const RingStages& stages);

 private:
  Pipeline& pipeline_;
  const std::uint64_t buffer_size_;
  const std::size_t max_buffers_;
  device::StagingMemory memory_;
};

}  // namespace headrace::engine
