#include "device/cuda/fence.hpp"

#include <algorithm>
#include <utility>

#include "device/cuda/checksums.hpp"

namespace headrace::device::cuda {
namespace {

std::vector<GpuSegment> locate_segments(const CopyList& list, auto start_of) {
  std::vector<GpuSegment> gpu_segments;
  gpu_segments.reserve(list.segments.size());
  for (Segment& segment : list.segments)
    gpu_segments.push_back({start_of(list.pieces[segment.piece]) + segment.skip, &segment});
  return gpu_segments;
}

}  // namespace

std::vector<GpuSegment> segments_in_targets(const CopyList& list) {
  return locate_segments(list, [](const Piece& piece) { return piece.first_target(); });
}

std::vector<GpuSegment> segments_in_view(const BufferView& view, const CopyList& list) {
  return locate_segments(
      list, [&](const Piece& piece) { return &view.bytes[piece.begin() - view.offset]; });
}

CudaFence::Pools::Pools()
    : events(make_event),
      remainders([] { return make_pinned_words(SumBatch::capacity); }),
      frame_tables([] {
        return make_pinned_words(max_encoded_frames * sizeof(CodedFrame) / sizeof(std::uint32_t));
      }) {}

CudaFence::CudaFence(int ordinal, cudaStream_t stream, Pools& pools)
    : ordinal_(ordinal), stream_(stream), pools_(pools), event_(pools.events.take()) {}

CudaFence::~CudaFence() {
  pools_.events.give_back(std::move(event_));
  for (Sums& sums : sums_) pools_.remainders.give_back(std::move(sums.remainders));
  for (FrameTable& table : frame_tables_) pools_.frame_tables.give_back(std::move(table.memory));
}

void CudaFence::sum(std::span<const GpuSegment> gpu_segments) {
  while (!gpu_segments.empty()) {
    SumBatch batch{};
    const auto some =
        gpu_segments.first(std::min<std::size_t>(gpu_segments.size(), SumBatch::capacity));
    for (const auto& [start, segment] : some) {
      batch.starts[batch.count] = start;
      batch.sizes[batch.count++] = segment->size;
    }
    sums_.push_back({{some.begin(), some.end()}, pools_.remainders.take()});
    check_cuda(launch_sums(batch, sums_.back().remainders.get(), stream_), "launch a kernel");
    end_phase("checksum kernel");
    gpu_segments = gpu_segments.subspan(some.size());
  }
}

std::span<CodedFrame> CudaFence::share_frames(std::span<CodedFrame* const> frames) {
  frames = frames.first(std::min(frames.size(), max_encoded_frames));
  frame_tables_.push_back({{frames.begin(), frames.end()}, pools_.frame_tables.take()});
  const std::span copies(frame_tables_.back().copies(), frames.size());
  std::ranges::transform(frames, copies.begin(), [](const CodedFrame* frame) { return *frame; });
  return copies;
}

void CudaFence::end_phase(const char* name) {
  if (stopwatch_) stopwatch_->lap(name);
}

std::vector<Span> CudaFence::phases() {
  if (!stopwatch_) return {};
  const OnGpu on_gpu(ordinal_);
  return std::exchange(stopwatch_, std::nullopt)->laps();
}

void CudaFence::record() {
  check_cuda(cudaEventRecord(event_.get(), stream_), "record an event on the stream");
}

void CudaFence::wait() {
  const OnGpu on_gpu(ordinal_);
  check_cuda(cudaEventSynchronize(event_.get()), "finish a copy");
  for (const auto& [gpu_segments, remainders] : sums_) {
    for (std::size_t i = 0; i < gpu_segments.size(); ++i)
      gpu_segments[i].segment->remainder = remainders.get()[i];
  }
  for (const FrameTable& table : frame_tables_) {
    for (std::size_t i = 0; i < table.originals.size(); ++i)
      *table.originals[i] = table.copies()[i];
  }
}

}  // namespace headrace::device::cuda
