#include "telemetry/hooks.hpp"

#include <algorithm>

#include "telemetry/counters.hpp"
#include "telemetry/run_record.hpp"
#include "util/error.hpp"

namespace headrace::telemetry {
namespace {

std::size_t position_in(const auto& table, std::string_view name, auto name_of) {
  const auto found = std::ranges::find(table, name, name_of);
  if (found == table.end()) fail(ErrorKind::argument, "no counter is named {}", quote(name));
  return static_cast<std::size_t>(found - table.begin());
}

}  // namespace

void count_served(std::string_view hook, std::uint64_t bytes, double seconds) {
  const std::size_t position = position_in(hook_names, hook, std::identity());
  Counters::shared().count_served(hook, bytes);
  if (RunRecord* const record = Recorder::shared().record()) {
    record->served.at(position) += bytes;
    record->served_nanoseconds += static_cast<std::uint64_t>(seconds * 1e9);
  }
}

void count_unserved(std::string_view reason, std::uint64_t bytes) {
  const std::size_t position = position_in(unserved_reasons, reason, &UnservedReason::code);
  Counters::shared().count_unserved(reason, bytes);
  if (RunRecord* const record = Recorder::shared().record()) {
    record->unserved.at(position) += bytes;
    ++record->unserved_calls.at(position);
  }
}

}  // namespace headrace::telemetry
