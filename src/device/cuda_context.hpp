// Errors, discovery and ownership for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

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
/// A failure shows in the calls that follow.
class OnGpu {
 public:
  explicit OnGpu(int ordinal);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

 private:
  void* before_ = nullptr;
};

/// Throws std::bad_alloc when the GPU is full.
Region allocate_on_gpu(int ordinal, std::uint64_t bytes);

struct CudaDeleter {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using CudaStream = std::unique_ptr<CUstream_st, CudaDeleter>;
using CudaEvent = std::unique_ptr<CUevent_st, CudaDeleter>;

/// On the current GPU, with high priority, and unordered against the default stream.
CudaStream make_stream();
/// On the current GPU. A thread that waits for it sleeps.
CudaEvent make_event();

}  // namespace headrace
