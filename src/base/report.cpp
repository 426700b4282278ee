#include "headrace/report.hpp"

#include <array>
#include <nlohmann/json.hpp>

#include "fail.hpp"

namespace headrace {
namespace {

using Json = nlohmann::ordered_json;

// In the order of the enumeration.
constexpr std::array<std::string_view, 6> route_names{"direct", "staged", "cached",
                                                      "mapped", "compat", "unconfirmed"};

Json describe(const std::vector<Reason>& reasons) {
  Json list = Json::array();
  for (const Reason& reason : reasons) {
    list.push_back({{"code", reason.code}, {"message", reason.message}, {"fix", reason.fix}});
  }
  return list;
}

}  // namespace

std::string_view to_string(Route route) { return route_names.at(static_cast<std::size_t>(route)); }

Route parse_route(std::string_view name) {
  for (std::size_t i = 0; i < route_names.size(); ++i) {
    if (route_names.at(i) == name) return static_cast<Route>(i);
  }
  fail(ErrorKind::argument, "unknown route {}; use direct, staged, cached or mapped", quote(name));
}

std::string Report::to_json() const {
  Json by_route = Json::object();
  for (const auto& [route, count] : routes) by_route[std::string(to_string(route))] = count;
  const Json json{{"bytes", bytes},
                  {"storage_bytes", storage_bytes},
                  {"seconds", seconds},
                  {"cpu_seconds", cpu_seconds},
                  {"device", device},
                  {"threads", threads},
                  {"routes", by_route},
                  {"verified", verified},
                  {"not_direct", describe(not_direct)},
                  {"fallbacks", describe(fallbacks)},
                  {"missing", missing},
                  {"unexpected", unexpected},
                  {"snapshot", snapshot}};
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace headrace
