// Writing results as JSON.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "headrace/report.hpp"

namespace headrace::inline util {

using Json = nlohmann::ordered_json;

inline void to_json(Json& json, const Reason& reason) {
  json = {{"code", reason.code}, {"message", reason.message}, {"fix", reason.fix}};
}

inline Json by_route(const std::map<Route, std::uint64_t>& routes) {
  Json json = Json::object();
  for (const auto& [route, count] : routes) json[std::string(to_string(route))] = count;
  return json;
}

template <class Items, class Describe>
Json json_list(const Items& items, Describe describe) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(describe(item));
  return list;
}

/// Bytes that are not UTF-8 become the replacement character.
inline std::string ascii_text(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace headrace::inline util
