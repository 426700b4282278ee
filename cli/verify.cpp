#include <fmt/core.h>

#include "commands.hpp"
#include "headrace/detail/objects.hpp"
#include "headrace/detail/reports.hpp"
#include "headrace/detail/saving.hpp"
#include "headrace/detail/waiting.hpp"
#include "headrace/headrace.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

// Whatever keeps a URL from being listed, verifying it gives the better message.
std::vector<std::uint64_t> steps_of(const std::string& location) {
  std::error_code ignored;
  const bool is_url = detail::names_url(location);
  if (is_url ? location.ends_with(".safetensors") || location.ends_with(".hrpack")
             : !std::filesystem::is_directory(location, ignored))
    return {};
  try {
    const detail::PollScope scope(check_interrupt);
    return detail::OpenStep::candidates(Checkpoints(location));
  } catch (const Error&) {
    if (!is_url) throw;
    return {};
  }
}

// The folder of a run stands for each of its steps.
std::vector<Source> sources_of(const Arguments& arguments) {
  std::vector<Source> sources;
  if (arguments.source.size() == 1) {
    for (const std::uint64_t step : steps_of(arguments.source[0])) {
      sources.emplace_back(Checkpoints(arguments.source[0]).folder_of(step));
    }
  }
  if (sources.empty()) sources.emplace_back(arguments.paths());
  return sources;
}

Report verify_one(const Source& source) {
  ProgressLine progress("Verifying");
  return verify(source, {.progress = [&](auto done, auto total) { progress.update(done, total); }});
}

}  // namespace

void run_verify(const Arguments& arguments) {
  catch_interrupts();
  std::optional<Report> total;
  std::string faults;
  for (const Source& source : sources_of(arguments)) {
    try {
      const Report report = verify_one(source);
      total ? detail::add_to(*total, report) : void(total = report);
      if (arguments.json) continue;
      fmt::print("{}: {} {}\n", printable(detail::name_to_show(source.paths()[0])),
                 format_bytes(report.bytes), bold("verified"));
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
