// The codec `ans` on the GPU. A block of threads takes one frame, a warp one plane, and a lane two
// coders; codec/ans.hpp defines those. `frames` is pinned host memory, which the kernels fill in.
#pragma once

#include <cuda_runtime_api.h>

#include "device/coded_frames.hpp"

namespace headrace::device::cuda {

/// The symbols of a row that a warp codes at once are a *half row*.
inline constexpr unsigned half_rows = 2;

/// Queues a kernel that verifies and decodes frames, whose offsets both count from `scratch`.
/// Whatever a frame's stored bytes are, the kernel reads only those, writes exactly the frame's
/// plain bytes, and takes a bounded time. A frame that is not sound becomes zeros.
cudaError_t launch_decode(std::span<CodedFrame> frames, std::byte* scratch, cudaStream_t stream);

/// Queues kernels that encode frames from `buffers.plain` to `buffers.stored`.
cudaError_t launch_encode(std::span<CodedFrame> frames, const EncodeBuffers& buffers,
                          cudaStream_t stream);

}  // namespace headrace::device::cuda
