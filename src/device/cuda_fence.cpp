#include "cuda_fence.hpp"

#include <algorithm>
#include <utility>

#include "cuda_checksums.hpp"

namespace headrace {

CudaFence::Supplies::Supplies()
    : events(make_event), remainders([] { return make_pinned_words(SumBatch::capacity); }) {}

CudaFence::CudaFence(int ordinal, cudaStream_t stream, Supplies& supplies)
    : ordinal_(ordinal), stream_(stream), supplies_(supplies), event_(supplies.events.take()) {}

CudaFence::~CudaFence() {
  supplies_.events.give_back(std::move(event_));
  for (Sums& sums : sums_) supplies_.remainders.give_back(std::move(sums.remainders));
}

void CudaFence::sum_targets(const Cargo& cargo) { sum(cargo, &Piece::first_target); }

void CudaFence::sum_landing(const Landing& landing, const Cargo& cargo) {
  sum(cargo, [&](const Piece& piece) { return &landing.bytes[piece.begin() - landing.offset]; });
}

void CudaFence::sum(const Cargo& cargo,
                    const std::function<const std::byte*(const Piece&)>& start_of) {
  for (auto segments = cargo.segments; !segments.empty();) {
    SumBatch batch{};
    const auto some = segments.first(std::min<std::size_t>(segments.size(), SumBatch::capacity));
    for (const Segment& segment : some) {
      batch.starts[batch.count] = start_of(cargo.pieces[segment.piece]) + segment.skip;
      batch.sizes[batch.count++] = segment.size;
    }
    sums_.push_back({some, supplies_.remainders.take()});
    check_cuda(launch_sums(batch, sums_.back().remainders.get(), stream_), "launch a kernel");
    end_phase("checksum kernel");
    segments = segments.subspan(some.size());
  }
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
  for (const auto& [segments, remainders] : sums_) {
    for (std::size_t i = 0; i < segments.size(); ++i) segments[i].remainder = remainders.get()[i];
  }
}

}  // namespace headrace
