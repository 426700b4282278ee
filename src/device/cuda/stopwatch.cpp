#include "device/cuda/stopwatch.hpp"

namespace headrace::device::cuda {
namespace {

CudaEvent stamp(cudaStream_t stream) {
  CudaEvent event = make_timed_event();
  check_cuda(cudaEventRecord(event.get(), stream), "record an event on the stream");
  return event;
}

}  // namespace

CudaStopwatch::CudaStopwatch(cudaStream_t stream, cudaStream_t idle)
    : stream_(stream), idle_(idle) {
  events_.push_back(stamp(stream_));
}

void CudaStopwatch::lap(const char* name) {
  events_.push_back(stamp(stream_));
  names_.push_back(name);
}

// CUDA gives intervals as floats, which are precise only if short. So the GPU's clock is matched to
// the host's anew for each call.
std::vector<Span> CudaStopwatch::laps() const {
  const CudaEvent present = stamp(idle_);
  check_cuda(cudaEventSynchronize(present.get()), "read the GPU's clock");
  const auto now = Clock::now();
  const auto time_of = [&](const CudaEvent& event) {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, event.get(), present.get()), "time a copy");
    return now - from_seconds(static_cast<double>(milliseconds) / 1e3);
  };
  std::vector<Span> spans;
  spans.reserve(names_.size());
  for (std::size_t i = 0; i < names_.size(); ++i) {
    spans.push_back({names_[i], time_of(events_[i]), time_of(events_[i + 1])});
  }
  return spans;
}

}  // namespace headrace::device::cuda
