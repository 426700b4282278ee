#pragma once

#include <mutex>
#include <vector>

#include "device/cuda/context.hpp"
#include "device/cuda/stopwatch.hpp"
#include "device/device.hpp"

namespace headrace::device::cuda {

/// A pool of events, streams or pinned words, since making one takes the driver's lock.
/// Thread-safe.
template <class Handle>
class ReusePool {
 public:
  explicit ReusePool(Handle (*make)()) : make_(make) {}

  Handle take() {
    std::unique_lock lock(mutex_);
    if (spare_.empty()) {
      lock.unlock();
      return make_();
    }
    Handle handle = std::move(spare_.back());
    spare_.pop_back();
    return handle;
  }
  void give_back(Handle handle) {
    const std::lock_guard lock(mutex_);
    spare_.push_back(std::move(handle));
  }

 private:
  Handle (*make_)();
  std::mutex mutex_;
  std::vector<Handle> spare_;
};

/// A segment, and where its bytes lie on the GPU.
struct GpuSegment {
  const std::byte* start;
  Segment* segment;
};

std::vector<GpuSegment> segments_in_targets(const CopyList& list);
std::vector<GpuSegment> segments_in_view(const BufferView& view, const CopyList& list);

/// Marks the end of some work on one stream, and holds the results that the work computes.
class CudaFence final : public Fence {
 public:
  struct Pools {
    Pools();
    ReusePool<CudaEvent> events;
    ReusePool<PinnedWords> remainders;
    ReusePool<PinnedWords> frame_tables;
  };

  CudaFence(int ordinal, cudaStream_t stream, Pools& pools);
  CudaFence(const CudaFence&) = delete;
  CudaFence& operator=(const CudaFence&) = delete;
  ~CudaFence() override;

  /// Queues kernels that compute the segments' remainders. `wait` stores them in the segments.
  void sum(std::span<const GpuSegment> gpu_segments);
  /// Copies up to `max_encoded_frames` of the frames to memory that a kernel can read and write.
  /// `wait` copies them back.
  std::span<CodedFrame> share_frames(std::span<CodedFrame* const> frames);
  /// Times the work that is queued from now on. `idle` is a stream with no work.
  void start_timing(cudaStream_t idle) { stopwatch_.emplace(stream_, idle); }
  /// Names the work queued since the previous phase, if the fence is timed.
  void end_phase(const char* name);
  void record();
  void wait() override;
  std::vector<Span> phases() override;

 private:
  struct Sums {
    std::vector<GpuSegment> gpu_segments;
    PinnedWords remainders;
  };

  struct FrameTable {
    std::vector<CodedFrame*> originals;
    PinnedWords memory;

    CodedFrame* copies() const { return reinterpret_cast<CodedFrame*>(memory.get()); }
  };

  int ordinal_;
  cudaStream_t stream_;
  Pools& pools_;
  CudaEvent event_;
  std::vector<Sums> sums_;
  std::vector<FrameTable> frame_tables_;
  std::optional<CudaStopwatch> stopwatch_;
};

/// Calls `queue`. If that throws, waits for the stream, so that nothing is left in flight.
template <class Queue>
void queue_or_drain(cudaStream_t stream, Queue queue) {
  try {
    queue();
  } catch (...) {
    cudaStreamSynchronize(stream);
    throw;
  }
}

/// Makes the fences of one GPU, and must outlive them. Thread-safe.
class CudaFences {
 public:
  explicit CudaFences(int ordinal) : ordinal_(ordinal) {}

  /// Must be called before any work.
  void time_phases() {
    const OnGpu on_gpu(ordinal_);
    timing_stream_ = make_stream();
  }

  /// Calls `queue` with a new fence and the GPU current, and records the fence after the queued
  /// work.
  template <class Queue>
  std::unique_ptr<CudaFence> fenced(cudaStream_t stream, Queue queue) {
    const OnGpu on_gpu(ordinal_);
    auto fence = std::make_unique<CudaFence>(ordinal_, stream, pools_);
    queue_or_drain(stream, [&] {
      queue(*fence);
      fence->record();
    });
    return fence;
  }

  /// Like `fenced`, but times the phases after `time_phases`.
  template <class Queue>
  std::unique_ptr<CudaFence> timed(cudaStream_t stream, Queue queue) {
    if (!timing_stream_) return fenced(stream, queue);
    const std::lock_guard lock(timing_mutex_);
    return fenced(stream, [&](CudaFence& fence) {
      fence.start_timing(timing_stream_.get());
      queue(fence);
    });
  }

 private:
  const int ordinal_;
  CudaFence::Pools pools_;
  CudaStream timing_stream_;
  std::mutex timing_mutex_;  // keeps other threads' work out of a phase
};

}  // namespace headrace::device::cuda
