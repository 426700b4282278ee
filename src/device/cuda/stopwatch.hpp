#pragma once

#include <vector>

#include "device/cuda/context.hpp"
#include "util/clock.hpp"

namespace headrace::device::cuda {

/// Times consecutive work on a stream by the GPU's clock. The GPU must be current.
class CudaStopwatch {
 public:
  /// `idle` is a stream that has no other work.
  CudaStopwatch(cudaStream_t stream, cudaStream_t idle);

  /// Names what has been queued since the last lap.
  void lap(const char* name);
  /// Once the work has ended: the laps, by the host's clock.
  std::vector<Span> laps() const;

 private:
  cudaStream_t stream_;
  cudaStream_t idle_;
  std::vector<CudaEvent> events_;
  std::vector<const char*> names_;
};

}  // namespace headrace::device::cuda
