// `headrace verify`.
#include <fmt/core.h>

#include "checkpoint/run_steps.hpp"
#include "commands.hpp"
#include "engine/report_json.hpp"
#include "engine/runtime.hpp"
#include "format/format.hpp"
#include "headrace/headrace.hpp"
#include "storage/location.hpp"
#include "terminal.hpp"
#include "util/cancel.hpp"

namespace headrace::cli {
namespace {

// The step manifests, if `location` is the folder of a checkpoint run. An error in listing a URL is
// ignored, because verifying that URL gives a better message.
std::vector<storage::Location> find_step_manifests(const storage::Location& location) {
  const Engine engine = Engine::shared();
  const Runtime& runtime = Runtime::of(engine);
  // Asking a server costs a request, so a remote model file is recognized by its name.
  if (location.is_remote() ? format::is_model_file_name(location.name())
                           : !runtime.storage().is_folder(location))
    return {};
  try {
    const CancelScope scope(check_interrupt);
    return checkpoint::step_manifests(location, runtime);
  } catch (const Error&) {
    if (!location.is_remote()) throw;
    return {};
  }
}

struct VerifyTarget {
  std::string name;  ///< The name in the output.
  Source source;
};

// The folder of a run stands for each of its steps. A step is opened by its manifest, because a
// model file that a user put in its folder would otherwise be verified in its place.
std::vector<VerifyTarget> verify_targets(const Arguments& arguments) {
  std::vector<VerifyTarget> targets;
  if (arguments.source.size() == 1) {
    for (const storage::Location& manifest :
         find_step_manifests(storage::Location::parse(arguments.source[0])))
      targets.push_back({manifest.parent().text(), std::filesystem::path(manifest.text())});
  }
  if (targets.empty()) targets.push_back({arguments.source[0], arguments.paths()});
  return targets;
}

Report verify_one(const Source& source) {
  ProgressLine progress("Verifying");
  return verify(source, {.progress = [&](auto done, auto total) { progress.update(done, total); }});
}

}  // namespace

void run_verify(const Arguments& arguments) {
  catch_interrupts();
  std::optional<Report> total;
  std::string errors;
  for (const auto& [name, source] : verify_targets(arguments)) {
    try {
      const Report report = verify_one(source);
      total ? total->merge(report) : void(total = report);
      if (arguments.json) continue;
      fmt::print("{}: {} {}\n", printable(storage::Location::redact(name)),
                 format_bytes(report.bytes), bold("verified"));
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::argument) throw;
      errors += fmt::format("{}{}", errors.empty() ? "" : "; and ", error.what());
    }
  }
  check_interrupt();
  if (!errors.empty()) throw Error(ErrorKind::checksum, errors);
  if (arguments.json) print_json(engine::report_json(*total));
}

}  // namespace headrace::cli
