// Errors, discovery and ownership for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "headrace/tensor.hpp"

namespace headrace {

/// Throws unless `status` is success. `action` completes "CUDA could not ...".
void check_cuda(cudaError_t status, std::string_view action);

/// Throws, with the cause, unless this process can use that GPU.
void require_gpu(int ordinal);

/// Makes a GPU current, and afterwards puts back the thread's context, or its lack of one.
/// A failure shows in the calls that follow. Those do not upset another thread that is capturing a
/// CUDA graph, as a training loop may while a save goes on.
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
/// Holds what cudaHostRegister did to memory, and not the memory.
using HostRegistration = std::unique_ptr<std::byte, CudaDeleter>;

/// On the current GPU, with high priority, and unordered against the default stream.
CudaStream make_stream();
/// On the current GPU. A thread that waits for it sleeps.
CudaEvent make_event();
/// On the current GPU. It keeps the time at which its stream reached it.
CudaEvent make_timed_event();
/// Host memory that a kernel can write.
PinnedWords make_pinned_words(std::size_t count);

}  // namespace headrace
