#include "recorder.hpp"

#include <fcntl.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

namespace headrace::dropin {

Recorder::Recorder() {
  const char* path = std::getenv(record_variable);
  const Descriptor file(path == nullptr ? -1 : ::open(path, O_RDWR | O_CLOEXEC));
  if (!file) return;
  path_ = path;
  record_ = Mapping(sizeof(Record), PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
}

void Recorder::add(Direction direction, DeviceId device, const Report& report) {
  if (!record_) return;
  auto& record = *reinterpret_cast<Record*>(record_.bytes().data());
  for (const auto& [route, count] : report.routes) {
    record.routes.at(static_cast<std::size_t>(route)) += count;
  }
  record.bytes.at(static_cast<std::size_t>(direction)) += report.bytes;
  record.storage_bytes += report.storage_bytes;
  record.devices |= std::uint64_t{1} << static_cast<unsigned>(device.ordinal() + 1) % 64;
  for (const Reason& reason : report.fallbacks) note("fallbacks", reason);
}

void Recorder::note(const char* list, const Reason& reason) {
  const std::lock_guard lock(mutex_);
  if (!record_ || !noted_.insert(reason.code).second) return;
  const nlohmann::json line{list, reason.code, reason.message, reason.fix};
  std::ofstream(path_, std::ios::app | std::ios::in)
      << line.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace headrace::dropin
