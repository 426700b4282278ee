#include "headrace/report.hpp"

#include <array>

#include "fail.hpp"
#include "headrace/dataset.hpp"
#include "headrace/detail/reports.hpp"
#include "json_output.hpp"
#include "tally.hpp"

namespace headrace {
namespace {

// In the order of the enumeration.
constexpr std::array<std::string_view, route_count> route_names{
    "direct", "staged", "cached", "mapped", "compat", "unconfirmed", "remote"};

Json json_of(const Report& report) {
  return {{"bytes", report.bytes},
          {"storage_bytes", report.storage_bytes},
          {"seconds", report.seconds},
          {"cpu_seconds", report.cpu_seconds},
          {"device", report.device},
          {"threads", report.threads},
          {"routes", by_route(report.routes)},
          {"verified", report.verified},
          {"not_direct", report.not_direct},
          {"fallbacks", report.fallbacks},
          {"missing", report.missing},
          {"unexpected", report.unexpected},
          {"snapshot", report.snapshot},
          {"decoded", report.decoded}};
}

}  // namespace

std::string_view to_string(Route route) { return route_names.at(static_cast<std::size_t>(route)); }

Route parse_route(std::string_view name) {
  for (std::size_t i = 0; i < route_names.size(); ++i) {
    if (route_names.at(i) == name) return static_cast<Route>(i);
  }
  fail(ErrorKind::argument, "unknown route {}; use direct, staged, cached, mapped or remote",
       quote(name));
}

void detail::add_to(Report& total, const Report& report) {
  total.bytes += report.bytes;
  total.storage_bytes += report.storage_bytes;
  total.seconds += report.seconds;
  total.cpu_seconds += report.cpu_seconds;
  for (const auto& [route, bytes] : report.routes) total.routes[route] += bytes;
  for (const auto& [place, bytes] : report.decoded) total.decoded[place] += bytes;
  add_new(total.not_direct, report.not_direct);
  add_new(total.fallbacks, report.fallbacks);
}

std::string Report::to_json() const { return ascii_text(json_of(*this)); }

std::string DatasetReport::to_json() const {
  Json json = json_of(*this);
  json.update({{"batches", batches},
               {"records", records},
               {"wait_seconds", wait_seconds},
               {"compute_seconds", compute_seconds},
               {"io_seconds", io_seconds},
               {"overlap_factor", overlap_factor},
               {"limit", limit},
               {"prefetch_bytes", prefetch_bytes},
               {"read_bytes", read_bytes}});
  return ascii_text(json);
}

}  // namespace headrace
