#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "device/cuda/context.hpp"

namespace headrace::dropin {

/// Pinned memory through which a stream-ordered call moves bytes between the GPU and a file.
///
/// A stream that waits for a thread that calls CUDA can deadlock, because streams share the GPU's
/// queues and the driver's locks. So the stream does the GPU copy itself, and waits only for
/// threads that move bytes between this buffer and the file. The copy is a kernel because its size
/// may be known only when it runs.
class BounceBuffer {
 public:
  static constexpr std::size_t capacity = std::size_t{16} << 20U;

  /// Leases a buffer for queueing work on `stream`, which first waits for the buffer's earlier
  /// work. Work queued during the lease has exclusive use of the buffer.
  static std::shared_ptr<BounceBuffer> lease(cudaStream_t stream);

  /// Queues a short host function, which must not use CUDA or throw.
  void enqueue(std::function<void()> call);
  /// Queues a host function that may block. It runs on the pool, and the stream waits for it.
  void enqueue_blocking(std::function<void()> call);
  /// Queues a copy of at most `max_size` bytes. An earlier queued function must call `set_copy`.
  void enqueue_copy(bool to_device, std::size_t max_size);

  /// Describes the next copy, and returns its host memory. Call it only from a queued function.
  std::byte* set_copy(std::byte* device_memory, std::size_t size);

  BounceBuffer();

 private:
  struct Control {
    std::byte* device_memory;
    std::byte* host_memory;
    std::size_t size;
    std::uint32_t calls_ended;
  };

  std::byte* memory_ = nullptr;  // never freed
  Control* control_ = nullptr;
  device::cuda::CudaEvent last_work_ = device::cuda::make_event();
  std::mutex mutex_;  // held during a lease; guards the next two members
  cudaStream_t stream_ = nullptr;
  std::uint32_t calls_queued_ = 0;
  // Guarded by the mutex of the BounceBufferPool.
  int ordinal_ = 0;
  unsigned long long stream_id_ = 0;
  unsigned leases_ = 0;
};

/// Queues a kernel that reads its two addresses and its size from `control` when it runs.
cudaError_t launch_late_copy(const void* control, bool to_device, std::size_t max_size,
                             cudaStream_t stream);

}  // namespace headrace::dropin
