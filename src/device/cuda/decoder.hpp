#pragma once

#include <array>
#include <atomic>

#include "device/cuda/batches.hpp"

namespace headrace::device::cuda {

/// Device::decode for one GPU. A batch of chunks is copied to scratch memory, decoded there, and
/// delivered from there. A *lane* is a stream with its share of the scratch, which the stream's
/// order protects, so no thread waits for room. Thread-safe.
class CudaDecoder {
 public:
  /// The GPU must be current.
  CudaDecoder(CudaFences& fences, Region scratch, bool can_batch_copies);

  std::unique_ptr<Fence> decode(const BufferView& stored, const FrameList& frames,
                                const CopyList& list, CopyMode mode);

 private:
  struct Lane {
    CudaStream stream;
    std::mutex mutex;  // keeps the work of one batch together
    std::byte* scratch = nullptr;
  };

  void queue(std::span<BatchMember> members, const Lane& lane, CudaFence& fence) const;

  CudaFences& fences_;
  const Region scratch_;
  const std::uint64_t lane_size_;
  const bool can_batch_copies_;
  std::array<Lane, decode_lanes> lanes_;
  std::atomic<std::size_t> turn_ = 0;
  CudaBatches batches_;
};

}  // namespace headrace::device::cuda
