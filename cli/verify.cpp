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
std::vector<std::filesystem::path> step_manifests(const std::string& location) {
  std::error_code ignored;
  const bool is_url = detail::names_url(location);
  if (is_url ? location.ends_with(".safetensors") || location.ends_with(".hrpack")
             : !std::filesystem::is_directory(location, ignored))
    return {};
  try {
    const detail::PollScope scope(check_interrupt);
    return detail::OpenStep::manifests(Checkpoints(location));
  } catch (const Error&) {
    if (!is_url) throw;
    return {};
  }
}

struct Subject {
  std::filesystem::path name;  ///< What the output calls it.
  Source source;
};

// The folder of a run stands for each of its steps. A step is opened by its manifest, because a
// model file that a user put in its folder would otherwise be verified in its place.
std::vector<Subject> subjects_of(const Arguments& arguments) {
  std::vector<Subject> subjects;
  if (arguments.source.size() == 1) {
    for (const std::filesystem::path& manifest : step_manifests(arguments.source[0]))
      subjects.push_back({manifest.parent_path(), manifest});
  }
  if (subjects.empty()) subjects.push_back({arguments.source[0], arguments.paths()});
  return subjects;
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
  for (const auto& [name, source] : subjects_of(arguments)) {
    try {
      const Report report = verify_one(source);
      total ? detail::add_to(*total, report) : void(total = report);
      if (arguments.json) continue;
      fmt::print("{}: {} {}\n", printable(detail::name_to_show(name)), format_bytes(report.bytes),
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
