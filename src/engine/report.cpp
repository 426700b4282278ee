#include "headrace/report.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "engine/report_builder.hpp"
#include "engine/report_json.hpp"
#include "headrace/dataset.hpp"
#include "util/reason.hpp"
#include "util/text.hpp"

namespace headrace::engine {
namespace {

// In the order of the enumeration.
constexpr std::array<std::string_view, route_count> route_names{
    "direct", "staged", "cached", "mapped", "compat", "unconfirmed", "remote"};

// Joins two comma-separated lists of devices.
void add_devices(std::string& devices, std::string_view others) {
  for (const std::string_view device : split(others, ',')) {
    if (device.empty() || std::ranges::count(split(devices, ','), device) > 0) continue;
    devices.append(devices.empty() ? "" : ",").append(device);
  }
}

}  // namespace

}  // namespace headrace::engine

namespace headrace {

std::string_view to_string(Route route) {
  return engine::route_names.at(static_cast<std::size_t>(route));
}

Route parse_route(std::string_view name) {
  return static_cast<Route>(
      parse_name(name, engine::route_names, "route", "direct, staged, cached, mapped or remote"));
}

void Report::merge(const Report& other, Merge relation) {
  add_new(fallbacks, other.fallbacks);
  if (relation == Merge::same_bytes) return;
  bytes += other.bytes;
  storage_bytes += other.storage_bytes;
  seconds += other.seconds;
  cpu_seconds += other.cpu_seconds;
  engine::add_devices(device, other.device);
  threads = std::max(threads, other.threads);
  for (const auto& [route, count] : other.routes) routes[route] += count;
  for (const auto& [place, count] : other.decoded) decoded[place] += count;
  verified = verified && other.verified;
  add_new(not_direct, other.not_direct);
  add_new(page_cache, other.page_cache);
  if (!other.snapshot.empty()) snapshot = other.snapshot;

  std::set<std::string> known_missing(missing.begin(), missing.end());
  for (const std::string& name : other.missing) {
    if (known_missing.insert(name).second) missing.push_back(name);
  }
  const std::set<std::string> still_unexpected(other.unexpected.begin(), other.unexpected.end());
  std::erase_if(unexpected, [&](const auto& name) { return !still_unexpected.contains(name); });
}

}  // namespace headrace

namespace headrace::engine {

Json report_json(const Report& report) {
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
          {"decoded", report.decoded},
          {"page_cache", report.page_cache}};
}

}  // namespace headrace::engine

namespace headrace {

std::string Report::to_json() const { return ascii_text(engine::report_json(*this)); }

std::string DatasetReport::to_json() const {
  Json json = engine::report_json(*this);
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
