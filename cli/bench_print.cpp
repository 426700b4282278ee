#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "bench_output.hpp"
#include "headrace/error.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

using detail::Measurement;

void print_table(const Table& table) {
  auto rows = table.rows;
  rows.insert(rows.begin(), table.headings);
  std::vector<std::size_t> widths(table.headings.size());
  for (auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  fmt::print("{}\n", bold(table.title));
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += table.alignment[i] == '<' ? fmt::format("  {:<{}}", row[i], widths[i])
                                        : fmt::format("  {:>{}}", row[i], widths[i]);
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
  fmt::print("\n");
}

Json by_route(const std::map<Route, std::uint64_t>& routes) {
  Json json = Json::object();
  for (const auto& [route, bytes] : routes) json[std::string(to_string(route))] = bytes;
  return json;
}

Json describe(const Measurement& each) {
  const detail::Workload& load = each.workload;
  return {{"subject", each.subject},
          {"direction", load.writes ? "write" : "read"},
          {"random", load.random},
          {"warm", each.warm},
          {"block", load.block},
          {"depth", load.depth},
          {"bytes", each.bytes},
          {"operations", each.operations},
          {"seconds", each.seconds},
          {"rate", each.rate()},
          {"p50", each.p50},
          {"p95", each.p95},
          {"p99", each.p99},
          {"cpu_seconds_per_gb", each.cpu_seconds / static_cast<double>(each.bytes) * 1e9},
          {"routes", by_route(each.routes)}};
}

Json describe_survey(const BenchResult& result) {
  const detail::Survey& survey = result.survey;
  Json ceilings = Json::object();
  for (const auto& [key, each] : survey.ceilings) ceilings[key] = describe(each);
  Json jobs = Json::object();
  for (const detail::Forecast& each : survey.forecasts) {
    jobs[each.job] = {
        {"rate", each.rate},
        {"routes", by_route(each.routes)},
        {"slowest_hop", each.slowest_hop.empty() ? Json() : Json(each.slowest_hop)},
        {"bottleneck", each.is_held_by_hop ? Json(each.slowest_hop) : Json()},
        {"predicted_seconds", each.model_seconds ? Json(*each.model_seconds) : Json()}};
  }
  Json knees = Json::array();
  for (const detail::Knee& knee : survey.knees) {
    knees.emplace_back(describe(knee.at))["reached"] = knee.is_reached;
  }
  return {{"mount", survey.mount},
          {"file_system", survey.file_system},
          {"scratch_bytes", survey.file_size},
          {"model_bytes", result.model ? Json(result.model->bytes) : Json()},
          {"jobs", jobs},
          {"ceilings", ceilings},
          {"knees", knees},
          {"tuning", survey.tuning},
          {"unavailable", survey.unavailable}};
}

}  // namespace

// The conclusions come last, where a terminal leaves them in sight.
void print_tables(const BenchResult& result) {
  const std::vector<Table> tables = bench_tables(result);
  for (const Table& table : std::views::reverse(tables)) print_table(table);
  for (const std::string& line : bench_summary(result)) fmt::print("{}\n", printable(line));
}

Json bench_json(const BenchResult& result) {
  Json json{{"path", result.path}, {"device", result.device}};
  json.update(result.is_job_file ? Json{{"ignored", result.ignored}} : describe_survey(result));
  Json& measurements = json["measurements"] = Json::array();
  for (const Measurement& each : result.survey.measurements) measurements.push_back(describe(each));
  return json;
}

}  // namespace headrace::cli
