// Sending the work of many chunks to the GPU as one.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "device/cuda/fence.hpp"

namespace headrace::device::cuda {

/// One delivery in a batch.
struct BatchMember {
  BufferView source;
  std::vector<Piece> pieces;
  std::span<Segment> segments;
  FrameList frames;           ///< Empty unless the source is to be decoded.
  std::uint64_t scratch = 0;  ///< What the member needs of its batch's scratch.
  bool is_pinned = true;
  std::exception_ptr error;  ///< A failure of this member alone.
};

/// One copy of a member.
struct MemberCopy {
  BatchMember* member;
  std::span<const std::byte> from;
  std::byte* to;
};

/// The batches that a GPU can copy as one.
Batching batching_on(int ordinal);
/// Queues the copies as one if `as_one`, and CUDA accepts that. Otherwise it queues each by itself,
/// and a copy that fails sets its member's error.
void queue_member_copies(std::span<const MemberCopy> copies, bool as_one, cudaStream_t stream);

/// The PCIe link idles for some microseconds between two copies, but not between the copies of one
/// batch, and a kernel takes about as long for many frames as for one. So deliveries gather here
/// until their batch is full or is waited for. Thread-safe. It must outlive its fences.
class CudaBatches {
 public:
  /// Queues a batch's work. The members live until the fence has been waited for.
  using Queue = std::function<std::unique_ptr<CudaFence>(std::span<BatchMember>)>;

  /// `scratch` bounds the sum of the members' scratch in a batch.
  explicit CudaBatches(Queue queue, std::uint64_t scratch = 0)
      : queue_(std::move(queue)), scratch_(scratch) {}

  std::unique_ptr<Fence> add(BatchMember member);

 private:
  struct Batch;
  class MemberFence;

  void start(Batch& batch);
  void wait(Batch& batch);

  const Queue queue_;
  const std::uint64_t scratch_;
  std::mutex mutex_;  // never held during a call to CUDA
  std::shared_ptr<Batch> gathering_;
};

}  // namespace headrace::device::cuda
