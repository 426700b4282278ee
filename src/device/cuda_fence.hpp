#pragma once

#include <mutex>
#include <vector>

#include "cuda_context.hpp"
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

using EventPool = Spares<CudaEvent>;

class CudaFence final : public Fence {
 public:
  CudaFence(int ordinal, EventPool& pool) : ordinal_(ordinal), pool_(pool), event_(pool.take()) {}
  CudaFence(const CudaFence&) = delete;
  CudaFence& operator=(const CudaFence&) = delete;
  ~CudaFence() override { pool_.give_back(std::move(event_)); }

  void record(cudaStream_t stream) {
    check_cuda(cudaEventRecord(event_.get(), stream), "record an event on the stream");
  }
  void wait() override {
    const OnGpu on_gpu(ordinal_);
    check_cuda(cudaEventSynchronize(event_.get()), "finish a copy");
  }

 private:
  int ordinal_;
  EventPool& pool_;
  CudaEvent event_;
};

}  // namespace headrace
