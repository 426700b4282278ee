#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/chunk_timer.hpp"
#include "engine/codec_scratch.hpp"
#include "engine/scheduler.hpp"

namespace headrace::engine {

/// Runs the chunks of every transfer for one device. Thread-safe. Each chunk takes these steps:
///
///   to read:   lease -> storage step -> device step -> wait for the fence -> release
///   to write:  lease -> device step -> wait for the fence -> storage step -> release
///
/// Worker threads take the steps, and one more thread waits for the fences, in order.
///
/// On the routes `staged`, `direct` and `remote`, a worker only starts the storage step. The
/// store's completion queues the chunk again, and any worker continues it. The thread that ends a
/// chunk passes its checksums to BlockSums. A chunk that meets RouteUnavailable is planned again on
/// the next best route, unless its route was required. Any other error fails the transfer.
///
/// For a small transfer (TransferConfig::is_small) these hand-overs would cost more than the work.
/// So a thread that blocks on a small transfer runs that transfer's chunks too, and whichever
/// thread runs such a chunk waits for its copy itself.
class Pipeline {
 public:
  /// Times a thread that waits for a transfer, or works on it, for the counters.
  class WaitTimer {
   public:
    WaitTimer(Pipeline& pipeline, const TransferState& state);
    WaitTimer(const WaitTimer&) = delete;
    WaitTimer& operator=(const WaitTimer&) = delete;
    ~WaitTimer();

   private:
    Pipeline& pipeline_;
    const TransferState& state_;
    const std::optional<Clock::time_point> since_;
  };

  Pipeline(std::unique_ptr<device::Device> device, Sizing sizing, ChunkTimer timer);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  /// Every transfer must have drained.
  ~Pipeline();

  device::Device& device() const { return *device_; }
  const Sizing& sizing() const { return sizing_; }
  CodecScratch& codec_scratch() { return codec_scratch_; }
  /// Roughly how many workers have nothing to do. At least one.
  unsigned spare_threads() const;
  /// Whether chunks are open for over half of the workers. With 16 Python threads that each read
  /// 4 MiB at a time, handing every chunk to a worker would then lose a quarter of the rate.
  bool is_busy() const { return open_tasks_ > std::max(2U, sizing_.threads / 2); }

  /// Opens the plan's chunks in `state`, and queues them behind the work now on the transfer's
  /// stream. With `caller_blocks`, the calling thread runs the first one, if that can start now.
  void submit(Plan plan, storage::Store& store, TransferState& state, bool caller_blocks = false);
  /// Runs one of a transfer's queued chunks on the calling thread. False if none can start now.
  /// Workers are woken for every runnable chunk, so a transfer ends even if nobody calls this.
  bool run_one(TransferState& state);
  /// Closes the chunks of a failed transfer that have not started.
  void withdraw(TransferState& state);

 private:
  enum class Runner : std::uint8_t { worker, caller };
  // Lets a stream's callback reach the pipeline, which may have been destroyed by then.
  struct WeakHandle {
    std::mutex mutex;
    Pipeline* pipeline = nullptr;
  };

  void stop();
  void work();
  void wait_for_fences();
  void after_fence(std::unique_ptr<ChunkTask> task);
  ChunkTasks open(Plan plan, storage::Store& store, TransferState& state);
  void queue_after_stream(ChunkTasks tasks, TransferState& state);
  void run(std::unique_ptr<ChunkTask> task, Runner runner);
  void advance(std::unique_ptr<ChunkTask>& task, Runner runner);
  void take_storage_step(std::unique_ptr<ChunkTask>& task, Runner runner);
  void take_device_step(std::unique_ptr<ChunkTask>& task);
  void start_accesses(std::unique_ptr<ChunkTask> task,
                      const std::vector<storage::Access>& accesses);
  void reroute(const ChunkTask& task, RouteChoice choice);
  void recover(const ChunkTask& task, const std::exception_ptr& error);
  void finish(std::unique_ptr<ChunkTask> task, bool delivered);

  const std::unique_ptr<device::Device> device_;
  const Sizing sizing_;
  const ChunkTimer timer_;
  CodecScratch codec_scratch_{*device_, sizing_.codec_scratch};
  const std::shared_ptr<WeakHandle> handle_ = std::make_shared<WeakHandle>();
  std::atomic<std::size_t> open_tasks_ = 0;

  std::mutex mutex_;  // guards what follows; never held during I/O or a device call
  Scheduler scheduler_;
  std::deque<std::unique_ptr<ChunkTask>> fenced_;  // oldest first
  bool stopping_ = false;
  std::condition_variable runnable_;
  std::condition_variable has_fence_;

  std::vector<std::thread> threads_;
};

}  // namespace headrace::engine
