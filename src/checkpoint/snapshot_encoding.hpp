// The part of a snapshot that a GPU encodes on the way to host memory.
#pragma once

#include "checkpoint/gpu_encoder.hpp"
#include "checkpoint/snapshot.hpp"

namespace headrace::checkpoint {

/// Whether the tensor's frames are the same in any file, so that they can be encoded now.
inline bool has_own_frames(const SaveTensor& tensor) {
  return tensor.info.bytes() >= codec::Framing::min_bytes_for_own_frames;
}

/// Encodes tensors of one GPU into slabs, after the work now queued on the stream, and returns once
/// they are there. Each tensor then has `encoded` in place of its pieces. If the slabs run out, the
/// remaining tensors stay as they are. Returns the stored bytes of the tensors that it encoded.
std::uint64_t encode_into_slabs(GpuEncoder& encoder, std::span<SaveTensor* const> tensors,
                                Stream stream, SlabWriter& slabs,
                                engine::ReportBuilder& report_builder);

}  // namespace headrace::checkpoint
