// Sending the copies of many chunks to the GPU as one.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "device/cuda/fence.hpp"

namespace headrace::device::cuda {

/// The PCIe link idles for some microseconds between two copies, but not between the copies of one
/// batch. So deliveries gather here until their batch is full or is waited for. Thread-safe. It
/// must outlive its fences.
class CudaBatches {
 public:
  using ChooseStream = std::function<cudaStream_t(bool has_kernels)>;

  static Batching batching_on(int ordinal);

  CudaBatches(CudaFences& fences, ChooseStream choose_stream)
      : fences_(fences), choose_stream_(std::move(choose_stream)) {}

  /// The source must be pinned, and every piece a plain copy.
  std::unique_ptr<Fence> deliver(const BufferView& source, const CopyList& list);

 private:
  struct Batch;
  class MemberFence;

  void start(Batch& batch);
  void wait(Batch& batch);

  CudaFences& fences_;
  const ChooseStream choose_stream_;
  std::mutex mutex_;  // never held during a call to CUDA
  std::shared_ptr<Batch> gathering_;
};

}  // namespace headrace::device::cuda
