#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "cuda_context.hpp"

namespace headrace::dropin {

/// Pinned memory through which a stream's own work reaches a file.
///
/// A stream that waits for a thread which needs CUDA can deadlock, since streams share the GPU's
/// queues and the driver's locks. So the stream makes the copy itself, by a kernel, as its size may
/// be known only late; and it waits only for threads that move bytes between here and the file.
class Stage {
 public:
  static constexpr std::size_t capacity = std::size_t{16} << 20U;

  /// A stage that no other thread is queueing on, and whose earlier work this stream waits for.
  /// What is queued before the lease ends has it to itself.
  static std::shared_ptr<Stage> lease(cudaStream_t stream);

  /// Queues a short call that must not use CUDA or throw.
  void then(std::function<void()> call);
  /// Queues a call that may sleep. The stream waits for it.
  void then_wait_for(std::function<void()> call);
  /// Queues the copy that `aim` will have described by then, of at most `most` bytes.
  void then_copy(bool to_device, std::size_t most);

  /// For queued calls: sets the next copy, and gives the host memory at its other end.
  std::byte* aim(std::byte* device_memory, std::size_t size);

  Stage();

 private:
  struct Control {
    std::byte* device_memory;
    std::byte* host_memory;
    std::size_t size;
    std::uint32_t calls_ended;
  };

  std::byte* memory_ = nullptr;  // never freed
  Control* control_ = nullptr;
  CudaEvent last_work_ = make_event();
  std::mutex mutex_;  // held by the lease, for what follows
  cudaStream_t stream_ = nullptr;
  std::uint32_t calls_queued_ = 0;
  // Guarded by the mutex of the list of stages.
  int ordinal_ = 0;
  unsigned long long stream_id_ = 0;
  unsigned leases_ = 0;
};

/// Queues a copy whose ends and size are read from the three words at `control` when it runs.
cudaError_t launch_late_copy(const void* control, bool to_device, std::size_t most,
                             cudaStream_t stream);

}  // namespace headrace::dropin
