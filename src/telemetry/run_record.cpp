#include "telemetry/run_record.hpp"

#include <fcntl.h>

#include <cstdlib>
#include <fstream>

#include "util/fork.hpp"
#include "util/json_output.hpp"

namespace headrace::telemetry {

Recorder& Recorder::shared() {
  return made_once([] { return Recorder(); });
}

Recorder::Recorder() {
  const char* path = std::getenv(record_variable);
  const Descriptor file(path == nullptr ? -1 : ::open(path, O_RDWR | O_CLOEXEC));
  if (!file) return;
  path_ = path;
  record_ = Mapping(sizeof(RunRecord), PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
}

void Recorder::add(std::optional<Direction> direction, DeviceId device, const Report& report) {
  if (!record_) return;
  RunRecord& counts = *record();
  for (const auto& [route, count] : report.routes) {
    counts.routes.at(static_cast<std::size_t>(route)) += count;
  }
  if (direction) counts.bytes.at(static_cast<std::size_t>(*direction)) += report.bytes;
  if (direction) counts.storage_bytes += report.storage_bytes;
  counts.devices |= std::uint64_t{1} << static_cast<unsigned>(device.ordinal() + 1) % 64;
  for (const Reason& reason : report.fallbacks) note("fallbacks", reason);
}

void Recorder::note(const char* list, const Reason& reason) {
  if (!record_) return;
  Noted& noted = noted_.get();
  const std::lock_guard lock(noted.mutex);
  if (!noted.codes.insert(reason.code).second) return;
  std::ofstream(path_, std::ios::app | std::ios::in)
      << ascii_text(Json::array({list, reason.code, reason.message, reason.fix})) + '\n';
}

}  // namespace headrace::telemetry
