#include "device/cuda/decoder.hpp"

#include <algorithm>

#include "device/cuda/ans_kernels.hpp"
#include "device/cuda/moves.hpp"

namespace headrace::device::cuda {
namespace {

std::uint64_t scratch_for(std::uint64_t bytes) { return align_up(bytes, scratch_alignment); }

}  // namespace

CudaDecoder::CudaDecoder(CudaFences& fences, Region scratch, bool can_batch_copies)
    : fences_(fences),
      scratch_(std::move(scratch)),
      lane_size_(align_down(scratch_.size / decode_lanes, scratch_alignment)),
      can_batch_copies_(can_batch_copies),
      batches_(
          [this](std::span<BatchMember> members) {
            Lane& lane = lanes_.at(turn_++ % lanes_.size());
            const std::lock_guard lock(lane.mutex);
            return fences_.timed(lane.stream.get(),
                                 [&](CudaFence& fence) { queue(members, lane, fence); });
          },
          lane_size_) {
  for (std::size_t i = 0; i < lanes_.size(); ++i) {
    lanes_.at(i).stream = make_stream();
    lanes_.at(i).scratch = scratch_.data + i * lane_size_;
  }
}

std::unique_ptr<Fence> CudaDecoder::decode(const BufferView& stored, const FrameList& frames,
                                           const CopyList& list, CopyMode mode) {
  const std::uint64_t scratch = scratch_for(stored.bytes.size()) + scratch_for(frames.plain.size);
  if (scratch > lane_size_) throw std::logic_error("a chunk is too large to decode");
  return batches_.add({.source = stored,
                       .pieces = {list.pieces.begin(), list.pieces.end()},
                       .segments = list.segments,
                       .frames = frames,
                       .scratch = scratch,
                       .is_pinned = mode == CopyMode::batched});
}

// The members' frames and pieces get offsets within the lane's scratch, so that one launch of each
// kernel serves them all.
void CudaDecoder::queue(std::span<BatchMember> members, const Lane& lane, CudaFence& fence) const {
  const BufferView scratch{{lane.scratch, lane_size_}, 0, false, true};
  std::vector<MemberCopy> copies;
  std::vector<CodedFrame*> frames;
  std::vector<Piece> pieces;
  std::vector<GpuSegment> gpu_segments;
  std::uint64_t stored_at = 0;
  for (BatchMember& member : members) {
    const std::uint64_t plain_at = stored_at + scratch_for(member.source.bytes.size());
    copies.push_back({&member, member.source.bytes, lane.scratch + stored_at});
    for (CodedFrame& frame : member.frames.frames) {
      frame.stored_offset += stored_at;
      frame.plain_offset += plain_at;
      frames.push_back(&frame);
    }
    for (Piece& piece : member.pieces) piece.origin += plain_at - member.frames.plain.offset;
    std::ranges::copy(segments_in_view(scratch, {member.pieces, member.segments}),
                      std::back_inserter(gpu_segments));
    std::ranges::move(member.pieces, std::back_inserter(pieces));
    stored_at += member.scratch;
  }
  cudaStream_t stream = lane.stream.get();
  queue_member_copies(
      copies, can_batch_copies_ && std::ranges::all_of(members, &BatchMember::is_pinned), stream);
  fence.end_phase("copy");
  for (std::span rest(frames); !rest.empty();) {
    const auto table = fence.share_frames(rest);
    check_cuda(launch_decode(table, lane.scratch, stream), "launch a kernel");
    rest = rest.subspan(table.size());
  }
  fence.end_phase("decode kernel");
  queue_kernels(Direction::read, scratch, pieces, stream);
  fence.end_phase("scatter kernel");
  fence.sum(gpu_segments);
}

}  // namespace headrace::device::cuda
