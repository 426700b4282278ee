#include "run_summary.hpp"

#include <fmt/core.h>

#include <fstream>

#include "engine/report_json.hpp"
#include "reporting.hpp"
#include "telemetry/run_record.hpp"
#include "terminal.hpp"
#include "util/reason.hpp"

namespace headrace::cli {
namespace {

using telemetry::hook_names;
using telemetry::RunRecord;
using telemetry::unserved_reasons;

void add_reason(Report& report, const std::string& line) {
  const Json fields = Json::parse(line, nullptr, false);
  if (!fields.is_array() || fields.size() != 4) return;
  auto& list = fields[0] == "fallbacks" ? report.fallbacks : report.not_direct;
  const Reason reason{fields[1], printable(fields[2].get<std::string>()),
                      printable(fields[3].get<std::string>())};
  add_new(list, {reason});
}

Report report_of_run(const RunRecord& record, std::istream& reasons, const ChildExit& child) {
  Report report{.storage_bytes = record.storage_bytes,
                .seconds = child.seconds,
                .cpu_seconds = child.cpu_seconds};
  for (std::size_t route = 0; route < record.routes.size(); ++route) {
    const std::uint64_t bytes = record.routes.at(route);
    if (bytes > 0) report.routes[static_cast<Route>(route)] = bytes;
    report.bytes += bytes;
  }
  for (int bit = 0; bit < 64; ++bit) {
    if ((record.devices >> bit & 1U) == 0) continue;
    if (!report.device.empty()) report.device += ',';
    report.device += to_string(bit == 0 ? DeviceId() : DeviceId::cuda(bit - 1));
  }
  for (std::string line; std::getline(reasons, line);) add_reason(report, line);
  return report;
}

double served_seconds(const RunRecord& record) {
  return static_cast<double>(record.served_nanoseconds) / 1e9;
}

Json run_json(const RunRecord& record, const Report& report, int status) {
  Json json = engine::report_json(report);
  json.update({{"read_bytes", record.bytes[0].load()},
               {"written_bytes", record.bytes[1].load()},
               {"status", status},
               {"served", Json::object()},
               {"served_seconds", served_seconds(record)},
               {"unserved", Json::object()},
               {"unserved_calls", Json::object()}});
  for (std::size_t i = 0; i < hook_names.size(); ++i) {
    if (record.served.at(i) > 0) json["served"][hook_names.at(i)] = record.served.at(i).load();
  }
  for (std::size_t i = 0; i < unserved_reasons.size(); ++i) {
    if (record.unserved_calls.at(i) == 0) continue;
    json["unserved"][unserved_reasons.at(i).code] = record.unserved.at(i).load();
    json["unserved_calls"][unserved_reasons.at(i).code] = record.unserved_calls.at(i).load();
  }
  return json;
}

std::string describe_hooks(const RunRecord& record) {
  std::string text;
  for (std::size_t i = 0; i < hook_names.size(); ++i) {
    if (record.served.at(i) == 0) continue;
    text += fmt::format("{} {} {}", text.empty() ? "  served:" : ",", hook_names.at(i),
                        format_bytes(record.served.at(i)));
  }
  if (!text.empty()) text += fmt::format("; those calls took {:.2f} s\n", served_seconds(record));
  for (std::size_t i = 0; i < unserved_reasons.size(); ++i) {
    const std::uint64_t calls = record.unserved_calls.at(i);
    if (calls == 0) continue;
    text += fmt::format("  not served: {} in {} call{}. {}\n", format_bytes(record.unserved.at(i)),
                        calls, calls == 1 ? "" : "s", unserved_reasons.at(i).message);
  }
  return text;
}

}  // namespace

void print_run_summary(const Arguments& arguments, const std::filesystem::path& record_file,
                       const ChildExit& child) {
  std::ifstream file(record_file, std::ios::binary);
  RunRecord record{};
  file.read(reinterpret_cast<char*>(&record), sizeof record);
  const Report report = report_of_run(record, file, child);
  const std::string json = ascii_text(run_json(record, report, child.status)) + '\n';
  if (!arguments.report.empty() && !(std::ofstream(arguments.report) << json << std::flush)) {
    fmt::print(stderr, "headrace: cannot write the report to {}\n", printable(arguments.report));
  }
  if (arguments.json) return fmt::print(stderr, "{}", json);
  fmt::print(stderr,
             "headrace: in {:.1f} s, the program read {} and wrote {} through Headrace\n{}{}",
             child.seconds, format_bytes(record.bytes[0]), format_bytes(record.bytes[1]),
             describe_hooks(record), describe_routes(report));
}

}  // namespace headrace::cli
