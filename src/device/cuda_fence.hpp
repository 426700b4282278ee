#pragma once

#include <functional>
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

  /// Queues the sums of segments, which `wait` fills in. `start_of` says where on the GPU the span
  /// of a piece starts.
  void sum(std::span<Segment> segments,
           const std::function<const std::byte*(std::size_t piece)>& start_of);
  /// Times the work that follows. `idle` is a stream that has none.
  void start_timing(cudaStream_t idle) { stopwatch_.emplace(stream_, idle); }
  /// Names the work since the last phase, where it is timed.
  void end_phase(const char* name);
  void record();
  void wait() override;
  std::vector<Span> phases() override;

 private:
  struct Sums {
    std::span<Segment> segments;
    PinnedWords remainders;
  };

  int ordinal_;
  cudaStream_t stream_;
  Supplies& supplies_;
  CudaEvent event_;
  std::vector<Sums> sums_;
  std::optional<CudaStopwatch> stopwatch_;
};

}  // namespace headrace
