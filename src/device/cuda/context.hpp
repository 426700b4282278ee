// Errors, discovery and ownership for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "headrace/tensor.hpp"

namespace headrace::device::cuda {

/// Throws unless `status` is success. `action` completes "CUDA could not ...".
void check_cuda(cudaError_t status, std::string_view action);

/// Throws, with the cause, unless this process can use that GPU.
void require_gpu(int ordinal);

/// Makes a GPU current, and on destruction restores the thread's context, or its lack of one. A
/// failure shows in the CUDA calls that follow. Those calls do not disturb another thread that is
/// capturing a CUDA graph, as a training loop may during a save.
class OnGpu {
 public:
  explicit OnGpu(int ordinal);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  void* before_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

/// Throws std::bad_alloc when the GPU is full.
Region allocate_on_gpu(int ordinal, std::uint64_t bytes);

/// Frees within an `OnGpu`, since any thread may drop an engine at any time.
struct CudaDeleter {
  void operator()(cudaStream_t stream) const;
  void operator()(cudaEvent_t event) const;
  void operator()(std::uint32_t* words) const;
  void operator()(std::byte* registered) const;

  int ordinal = 0;
};
using CudaStream = std::unique_ptr<CUstream_st, CudaDeleter>;
using CudaEvent = std::unique_ptr<CUevent_st, CudaDeleter>;
using PinnedWords = std::unique_ptr<std::uint32_t, CudaDeleter>;
/// Owns a registration by cudaHostRegister, and not the memory.
using HostRegistration = std::unique_ptr<std::byte, CudaDeleter>;

/// A stream on the current GPU, with high priority, that does not synchronize with the default
/// stream.
CudaStream make_stream();
/// An event on the current GPU. A thread that waits for it sleeps instead of spinning.
CudaEvent make_event();
/// An event on the current GPU that records the time at which its stream reached it.
CudaEvent make_timed_event();
/// Host memory that a kernel can write.
PinnedWords make_pinned_words(std::size_t count);

}  // namespace headrace::device::cuda
