// How a caller's stream waits for storage: for ordered reads, and for the drop-in's stream calls.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace headrace::device {

/// Pinned memory through which work on a stream moves bytes between the GPU and a file.
///
/// A stream that waits for a thread that calls CUDA can deadlock, because streams share the GPU's
/// queues and the driver's locks. So the stream does the GPU copies itself, and waits only for
/// threads that move bytes between this buffer and the file. The copies are a kernel because they
/// are known only when it runs. A buffer is never freed.
class BounceBuffer {
 public:
  static constexpr std::size_t capacity = std::size_t{16} << 20U;
  static constexpr std::size_t max_copies = 16384;
  /// A copy is fastest if its two addresses are equal modulo this. The buffer is aligned to it, and
  /// has this many bytes beyond its capacity.
  static constexpr std::size_t alignment = 16;

  virtual ~BounceBuffer() = default;

  /// Queues a short host function, which must not use CUDA or throw.
  virtual void enqueue(std::function<void()> call) = 0;
  /// The same for a function that may block. It runs on a pool, and the stream waits for it.
  virtual void enqueue_blocking(std::function<void()> call) = 0;
  /// Queues the copies that earlier queued functions list, of about `size` bytes in all.
  virtual void enqueue_copies(bool to_device, std::size_t size) = 0;

  // Only a queued function may call the rest.

  virtual std::byte* memory() = 0;
  virtual void clear_copies() = 0;
  /// `host_memory` lies in the buffer.
  virtual void add_copy(std::byte* device_memory, std::byte* host_memory, std::size_t size) = 0;
};

/// Leases a buffer for queueing work on a stream of the current GPU, which first waits for the
/// buffer's earlier work. Work queued during the lease has exclusive use of the buffer.
std::shared_ptr<BounceBuffer> lease_bounce_buffer(void* stream);

}  // namespace headrace::device
