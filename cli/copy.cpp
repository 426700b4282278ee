#include <fmt/core.h>

#include "headrace/detail/objects.hpp"
#include "load.hpp"
#include "terminal.hpp"

namespace headrace::cli {

void print_copied(const char* done, const detail::Copied& copied) {
  const auto& [report, files] = copied;
  Report routes = report;
  routes.not_direct.clear();  // no GPU has a part in it
  fmt::print("{} {} file{}, {}, in {:.3f} s: {}\n{}", done, files, files == 1 ? "" : "s",
             format_bytes(report.bytes), report.seconds, rate_of(report), describe_routes(routes));
}

void run_copying(const Arguments& arguments, const char* doing, const char* done,
                 const std::function<detail::Copied(const detail::Progress&)>& job) {
  const detail::Copied copied = with_progress(doing, job);
  if (arguments.json) return print_json(Json::parse(copied.report.to_json()));
  print_copied(done, copied);
}

void run_copy(const Arguments& arguments) {
  run_copying(arguments, "Copying", "Copied", [&](const detail::Progress& progress) {
    return detail::copy(arguments.path, arguments.destination, progress);
  });
}

}  // namespace headrace::cli
