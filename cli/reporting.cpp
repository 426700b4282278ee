#include "reporting.hpp"

#include <fmt/core.h>

#include "engine/report_json.hpp"
#include "terminal.hpp"
#include "util/reason.hpp"

namespace headrace::cli {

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
  for (const Reason& reason : report.page_cache)
    text += fmt::format("  {}\n", message_and_fix(reason));
  std::string not_direct;
  for (const Reason& reason : report.not_direct) not_direct += " " + message_and_fix(reason);
  if (!not_direct.empty()) text += fmt::format("  Not direct:{}\n", not_direct);
  for (const Reason& reason : report.fallbacks)
    text += fmt::format("  Fallback: {}\n", message_and_fix(reason));
  return text;
}

void print_copied(const char* done, const tools::copy::CopyResult& copied) {
  const auto& [report, files] = copied;
  Report routes = report;
  routes.not_direct.clear();  // no GPU is involved
  fmt::print("{} {} file{}, {}, in {:.3f} s: {}\n{}", done, files, files == 1 ? "" : "s",
             format_bytes(report.bytes), report.seconds, rate_of(report), describe_routes(routes));
}

void run_copying(
    const Arguments& arguments, const char* doing, const char* done,
    const std::function<tools::copy::CopyResult(const tools::copy::CopyProgress&)>& job) {
  const tools::copy::CopyResult copied = with_progress(doing, job);
  if (arguments.json) return print_json(engine::report_json(copied.report));
  print_copied(done, copied);
}

}  // namespace headrace::cli
