#include "reporting.hpp"

#include <fmt/core.h>

#include "terminal.hpp"

namespace headrace::cli {
namespace {

std::string sentences(const std::vector<Reason>& reasons) {
  std::string text;
  for (const Reason& reason : reasons)
    text += " " + reason.message + (reason.fix.empty() ? "" : " " + reason.fix);
  return text;
}

}  // namespace

std::string format_rate(double rate) { return fmt::format("{:.2f} GB/s", rate / 1e9); }

std::string rate_of(const Report& report) {
  return bold(format_rate(static_cast<double>(report.bytes) / report.seconds));
}

std::string describe_routes(const Report& report) {
  std::string text;
  for (const auto& [route, count] : report.routes) {
    text += fmt::format("  Route {}: {} ({:.0f}%)\n", to_string(route), format_bytes(count),
                        100 * static_cast<double>(count) / static_cast<double>(report.bytes));
  }
  if (!report.not_direct.empty())
    text += fmt::format("  Not direct:{}\n", sentences(report.not_direct));
  for (const Reason& reason : report.fallbacks)
    text += fmt::format("  Fallback:{}\n", sentences({reason}));
  return text;
}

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

}  // namespace headrace::cli
