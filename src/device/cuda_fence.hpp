#pragma once

#include <mutex>
#include <vector>

#include "cuda_context.hpp"
#include "cuda_stopwatch.hpp"
#include "device.hpp"

namespace headrace {

/// Events and streams are reused, since making one takes the driver's lock. Thread-safe.
template <class Handle>
class Spares {
 public:
  explicit Spares(Handle (*make)()) : make_(make) {}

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
struct Summand {
  const std::byte* start;
  Segment* segment;
};

std::vector<Summand> summands_in_targets(const Cargo& cargo);
std::vector<Summand> summands_in(const Landing& landing, const Cargo& cargo);

/// The end of some work on one stream, and the checksums that are worked out on the way.
class CudaFence final : public Fence {
 public:
  struct Supplies {
    Supplies();
    Spares<CudaEvent> events;
    Spares<PinnedWords> remainders;
  };

  CudaFence(int ordinal, cudaStream_t stream, Supplies& supplies);
  CudaFence(const CudaFence&) = delete;
  CudaFence& operator=(const CudaFence&) = delete;
  ~CudaFence() override;

  /// Queues the sums of the segments, which `wait` fills in.
  void sum(std::span<const Summand> summands);
  /// Times the work that follows. `idle` is a stream that has none.
  void start_timing(cudaStream_t idle) { stopwatch_.emplace(stream_, idle); }
  /// Names the work since the last phase, where it is timed.
  void end_phase(const char* name);
  void record();
  void wait() override;
  std::vector<Span> phases() override;

 private:
  struct Sums {
    std::vector<Summand> summands;
    PinnedWords remainders;
  };

  int ordinal_;
  cudaStream_t stream_;
  Supplies& supplies_;
  CudaEvent event_;
  std::vector<Sums> sums_;
  std::optional<CudaStopwatch> stopwatch_;
};

/// Leaves nothing in flight on the stream if `queue` throws.
template <class Queue>
void queue_or_drain(cudaStream_t stream, Queue queue) {
  try {
    queue();
  } catch (...) {
    cudaStreamSynchronize(stream);
    throw;
  }
}

/// Makes the fences of one GPU, and outlives them. Thread-safe.
class CudaFences {
 public:
  explicit CudaFences(int ordinal) : ordinal_(ordinal) {}

  /// Comes before any work.
  void time_phases() {
    const OnGpu on_gpu(ordinal_);
    timing_stream_ = make_stream();
  }

  /// Calls `queue` with a fence and the GPU current, and sets the fence after what it has queued.
  template <class Queue>
  std::unique_ptr<CudaFence> fenced(cudaStream_t stream, Queue queue) {
    const OnGpu on_gpu(ordinal_);
    auto fence = std::make_unique<CudaFence>(ordinal_, stream, supplies_);
    queue_or_drain(stream, [&] {
      queue(*fence);
      fence->record();
    });
    return fence;
  }

  /// The same, with its phases timed if that was asked for.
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
  CudaFence::Supplies supplies_;
  CudaStream timing_stream_;
  std::mutex timing_mutex_;  // keeps other threads' work out of a phase
};

}  // namespace headrace
