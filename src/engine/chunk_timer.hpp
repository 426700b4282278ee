#pragma once

#include "engine/chunk_task.hpp"
#include "node/settings.hpp"
#include "telemetry/counters.hpp"

namespace headrace::telemetry {

class Trace;

}  // namespace headrace::telemetry

namespace headrace::engine {

/// Times one pipeline's chunks, for the counters, the trace and NVTX. Any thread may call it for a
/// task that the thread owns.
class ChunkTimer {
 public:
  /// Throws if the trace cannot be written.
  ChunkTimer(const node::Settings& settings, DeviceId device);

  bool traces() const { return trace_ != nullptr; }

  void begin_step(ChunkTask& task, Step step) const;
  /// Does nothing unless a step has begun.
  static void end_step(ChunkTask& task);
  void record(const ChunkTask& task, const ChunkCounts& counts) const;

  /// Returns the start of a caller's wait, or nothing if this wait is not counted.
  std::optional<Clock::time_point> begin_wait(const TransferState& state) const;
  void end_wait(const TransferState& state, Clock::time_point begun) const;

 private:
  DeviceId device_;
  bool counts_;
  telemetry::Trace* trace_;
};

}  // namespace headrace::engine
