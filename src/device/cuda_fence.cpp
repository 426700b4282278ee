#include "cuda_fence.hpp"

#include <algorithm>
#include <utility>

#include "cuda_checksums.hpp"

namespace headrace {
namespace {

std::vector<Summand> summands_of(const Cargo& cargo, auto start_of) {
  std::vector<Summand> summands;
  summands.reserve(cargo.segments.size());
  for (Segment& segment : cargo.segments)
    summands.push_back({start_of(cargo.pieces[segment.piece]) + segment.skip, &segment});
  return summands;
}

}  // namespace

std::vector<Summand> summands_in_targets(const Cargo& cargo) {
  return summands_of(cargo, [](const Piece& piece) { return piece.first_target(); });
}

std::vector<Summand> summands_in(const Landing& landing, const Cargo& cargo) {
  return summands_of(
      cargo, [&](const Piece& piece) { return &landing.bytes[piece.begin() - landing.offset]; });
}

CudaFence::Supplies::Supplies()
    : events(make_event), remainders([] { return make_pinned_words(SumBatch::capacity); }) {}

CudaFence::CudaFence(int ordinal, cudaStream_t stream, Supplies& supplies)
    : ordinal_(ordinal), stream_(stream), supplies_(supplies), event_(supplies.events.take()) {}

CudaFence::~CudaFence() {
  supplies_.events.give_back(std::move(event_));
  for (Sums& sums : sums_) supplies_.remainders.give_back(std::move(sums.remainders));
}

void CudaFence::sum(std::span<const Summand> summands) {
  while (!summands.empty()) {
    SumBatch batch{};
    const auto some = summands.first(std::min<std::size_t>(summands.size(), SumBatch::capacity));
    for (const auto& [start, segment] : some) {
      batch.starts[batch.count] = start;
      batch.sizes[batch.count++] = segment->size;
    }
    sums_.push_back({{some.begin(), some.end()}, supplies_.remainders.take()});
    check_cuda(launch_sums(batch, sums_.back().remainders.get(), stream_), "launch a kernel");
    end_phase("checksum kernel");
    summands = summands.subspan(some.size());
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
  for (const auto& [summands, remainders] : sums_) {
    for (std::size_t i = 0; i < summands.size(); ++i)
      summands[i].segment->remainder = remainders.get()[i];
  }
}

}  // namespace headrace
