#include "headrace/report.hpp"

#include <array>

#include "fail.hpp"
#include "json_output.hpp"

namespace headrace {
namespace {

// In the order of the enumeration.
constexpr std::array<std::string_view, 7> route_names{"direct", "staged",      "cached", "mapped",
                                                      "compat", "unconfirmed", "remote"};

}  // namespace

std::string_view to_string(Route route) { return route_names.at(static_cast<std::size_t>(route)); }

Route parse_route(std::string_view name) {
  for (std::size_t i = 0; i < route_names.size(); ++i) {
    if (route_names.at(i) == name) return static_cast<Route>(i);
  }
  fail(ErrorKind::argument, "unknown route {}; use direct, staged, cached, mapped or remote",
       quote(name));
}

std::string Report::to_json() const {
  const Json json{{"bytes", bytes},
                  {"storage_bytes", storage_bytes},
                  {"seconds", seconds},
                  {"cpu_seconds", cpu_seconds},
                  {"device", device},
                  {"threads", threads},
                  {"routes", by_route(routes)},
                  {"verified", verified},
                  {"not_direct", not_direct},
                  {"fallbacks", fallbacks},
                  {"missing", missing},
                  {"unexpected", unexpected},
                  {"snapshot", snapshot},
                  {"decoded", decoded}};
  return ascii_text(json);
}

}  // namespace headrace
