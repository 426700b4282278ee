#include "meter.hpp"

#include "nvtx.hpp"
#include "trace.hpp"

namespace headrace {
namespace {

const char* name_of(const Job& job, Step step) {
  if (step == Step::device && job.chunk.frames) return "decode";
  if (step == Step::device) return job.chunk.in_place ? "check" : "copy";
  return job.chunk.route == Route::mapped ? "map" : verb(job.direction());
}

}  // namespace

Meter::Meter(const Settings& settings, DeviceId device)
    : device_(device),
      counts_(settings.counters),
      trace_(settings.trace.empty() ? nullptr : &Trace::at(settings.trace)) {}

void Meter::begin_step(Job& job, Step step) const {
  if (!counts_ && !traces()) return;
  Timing& timing = job.timing;
  timing.open = step == Step::storage ? &timing.storage : &timing.device;
  *timing.open = {name_of(job, step), Clock::now()};
  timing.nvtx_range = start_nvtx_range(timing.open->name);
}

void Meter::end_step(Job& job) {
  Timing& timing = job.timing;
  if (timing.open == nullptr) return;
  std::exchange(timing.open, nullptr)->end = Clock::now();
  end_nvtx_range(timing.nvtx_range);
}

void Meter::record(const Job& job, const Moved& moved) const {
  const StoreTraits& file = job.store->traits();
  const std::uint64_t drive =
      moved.route == Route::remote ? job.store->remote()->server() : file.drive;
  const Passage passage{{device_, drive, job.direction(), moved.route},
                        file.name,
                        job.chunk.not_direct,
                        moved.bytes,
                        moved.storage_bytes,
                        job.chunk.extents.size(),
                        job.timing.depth,
                        job.timing.storage,
                        job.timing.device};
  if (counts_ && job.ledger->terms().reaches_storage) Counters::shared().count(passage);
  if (!traces()) return;
  try {
    trace_->add(passage, job.timing.phases);
  } catch (const Error& error) {
    job.ledger->tally().fallback(
        {"trace_failed", std::string(error.what()) + ", so it lacks events.", ""});
  }
}

std::optional<Clock::time_point> Meter::begin_wait(const Ledger& ledger) const {
  const Terms& terms = ledger.terms();
  const bool counts =
      counts_ && terms.direction == Direction::read && !terms.is_prefetch && !ledger.is_idle();
  return counts ? std::optional(Clock::now()) : std::nullopt;
}

void Meter::end_wait(const Ledger& ledger, Clock::time_point begun) const {
  const auto now = Clock::now();
  const bool has_stream = !device_.is_host() && ledger.terms().stream;
  const auto starved = has_stream ? std::clamp(ledger.stream_idle_since(), begun, now) : now;
  Counters::shared().count_wait(in_seconds(now - begun), in_seconds(now - starved));
}

}  // namespace headrace
