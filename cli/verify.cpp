#include <fmt/core.h>

#include "commands.hpp"
#include "headrace/headrace.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

// The folder of a run stands for each of its steps.
std::vector<Source> sources_of(const Arguments& arguments) {
  std::vector<Source> sources;
  std::error_code ignored;
  if (arguments.source.size() == 1 && std::filesystem::is_directory(arguments.source[0], ignored)) {
    const Checkpoints run(arguments.source[0]);
    for (const std::uint64_t step : run.steps()) sources.emplace_back(run.folder_of(step));
  }
  if (sources.empty()) sources.emplace_back(arguments.paths());
  return sources;
}

Report verify_one(const Source& source) {
  ProgressLine progress("Verifying");
  return verify(source, {.progress = [&](auto done, auto total) { progress.update(done, total); }});
}

void add_to(Report& total, const Report& report) {
  total.bytes += report.bytes;
  total.storage_bytes += report.storage_bytes;
  total.seconds += report.seconds;
  total.cpu_seconds += report.cpu_seconds;
  for (const auto& [route, bytes] : report.routes) total.routes[route] += bytes;
}

}  // namespace

void run_verify(const Arguments& arguments) {
  catch_interrupts();
  std::optional<Report> total;
  std::string faults;
  for (const Source& source : sources_of(arguments)) {
    try {
      const Report report = verify_one(source);
      total ? add_to(*total, report) : void(total = report);
      if (arguments.json) continue;
      fmt::print("{}: {} {}\n", printable(source.paths()[0].string()), format_bytes(report.bytes),
                 bold("verified"));
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::argument) throw;
      faults += fmt::format("{}{}", faults.empty() ? "" : "; and ", error.what());
    }
  }
  check_interrupt();
  if (!faults.empty()) throw Error(ErrorKind::checksum, faults);
  if (arguments.json) print_json(Json::parse(total->to_json()));
}

}  // namespace headrace::cli
