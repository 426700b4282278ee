#include "engine/chunk_timer.hpp"

#include "telemetry/trace.hpp"

namespace headrace::engine {
namespace {

const char* name_of(const ChunkTask& task, Step step) {
  if (step == Step::device && task.chunk.frames) return "decode";
  if (step == Step::device) return task.chunk.in_place ? "check" : "copy";
  return task.chunk.route == Route::mapped ? "map" : verb(task.direction());
}

}  // namespace

ChunkTimer::ChunkTimer(const node::Settings& settings, DeviceId device)
    : device_(device),
      counts_(settings.counters),
      trace_(settings.trace.empty() ? nullptr : &telemetry::Trace::at(settings.trace)) {}

void ChunkTimer::begin_step(ChunkTask& task, Step step) const {
  if (!counts_ && !traces()) return;
  Timing& timing = task.timing;
  timing.open = step == Step::storage ? &timing.storage : &timing.device;
  *timing.open = {name_of(task, step), Clock::now()};
  timing.nvtx_range = telemetry::start_nvtx_range(timing.open->name);
}

void ChunkTimer::end_step(ChunkTask& task) {
  Timing& timing = task.timing;
  if (timing.open == nullptr) return;
  std::exchange(timing.open, nullptr)->end = Clock::now();
  telemetry::end_nvtx_range(timing.nvtx_range);
}

void ChunkTimer::record(const ChunkTask& task, const ChunkCounts& counts) const {
  const storage::StoreTraits& file = task.store->traits();
  const std::uint64_t drive =
      counts.route == Route::remote ? task.store->remote()->server() : file.drive;
  const telemetry::ChunkRecord chunk{{device_, drive, task.direction(), counts.route},
                                     file.name,
                                     file.origin,
                                     task.chunk.not_direct,
                                     counts.bytes,
                                     counts.storage_bytes,
                                     task.chunk.extents.size(),
                                     task.timing.depth,
                                     task.timing.storage,
                                     task.timing.device};
  if (counts_ && task.state->config().reaches_storage) telemetry::Counters::shared().count(chunk);
  if (!traces()) return;
  try {
    trace_->add(chunk, task.timing.phases);
  } catch (const Error& error) {
    task.state->report_builder().fallback(
        {"trace_failed", std::string(error.what()) + ", so it lacks events.", ""});
  }
}

std::optional<Clock::time_point> ChunkTimer::begin_wait(const TransferState& state) const {
  const TransferConfig& config = state.config();
  const bool counts =
      counts_ && config.direction == Direction::read && !config.is_prefetch && !state.is_idle();
  return counts ? std::optional(Clock::now()) : std::nullopt;
}

void ChunkTimer::end_wait(const TransferState& state, Clock::time_point begun) const {
  const auto now = Clock::now();
  const bool has_stream = !device_.is_host() && state.config().stream;
  const auto starved = has_stream ? std::clamp(state.stream_idle_since(), begun, now) : now;
  telemetry::Counters::shared().count_wait(in_seconds(now - begun), in_seconds(now - starved));
}

}  // namespace headrace::engine
