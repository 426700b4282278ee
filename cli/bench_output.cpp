#include "bench_output.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "headrace/error.hpp"
#include "terminal.hpp"
#include "util/text.hpp"

namespace headrace::cli {
namespace {

using tools::bench::JobResult;
using tools::bench::Measurement;
using tools::bench::Survey;
using tools::bench::Workload;

using Row = std::vector<std::string>;

std::string display_name(const std::string& key) {
  const std::map<std::string, std::string> words{
      {"disk_read", "drive, reading"},
      {"disk_write", "drive, writing"},
      {"disk_read_small_pages", "the same with small pages, as fio has"},
      {"disk_write_small_pages", "the same with small pages, as fio has"},
      {"page_cache_read", "CPU, copying from the page cache"},
      {"link_to_gpu", "link, to the GPU"},
      {"link_from_gpu", "link, from the GPU"},
      {"cold_load", "cold load"},
      {"warm_load", "warm load"},
      {"page_cache", "page cache"}};
  return words.contains(key) ? words.at(key) : key;
}

std::string format_gb_per_second(double rate) {
  return fmt::format("{:.{}f}", rate / 1e9, rate < 1e9 ? 3 : 2);
}

std::string format_time(double seconds) {
  if (seconds >= 0.9995) return fmt::format("{:.2f} s", seconds);
  return seconds >= 0.9995e-3 ? fmt::format("{:.3g} ms", seconds * 1e3)
                              : fmt::format("{:.3g} us", seconds * 1e6);
}

std::string routes_of(const std::map<Route, std::uint64_t>& routes) {
  Row names;
  for (const auto& [route, bytes] : routes) names.emplace_back(to_string(route));
  return fmt::format("{}", fmt::join(names, "+"));
}

std::string access_of(const Measurement& each) {
  const Workload& load = each.workload;
  if (each.subject == "link" && each.routes.empty())
    return load.writes ? "from the GPU" : "to the GPU";
  return std::string(load.random ? "random " : "sequential ") + (load.writes ? "write" : "read");
}

std::string blocks_of(const Workload& load) {
  const std::string smallest = format_block(load.block);
  return load.block_step == 0 ? smallest : smallest + " to " + format_block(load.max_block);
}

Table job_table(const BenchResult& result) {
  Table table{"Whole jobs", {"job", "GB/s", "route", "slowest hop", "of its ceiling"}, "<><<>"};
  if (result.model) {
    table.headings.push_back("predicted for " + format_bytes(result.model->bytes));
    table.alignment += '>';
  }
  for (const JobResult& each : result.survey.jobs) {
    const auto ceiling = result.survey.ceilings.find(each.slowest_hop);
    const bool is_known = ceiling != result.survey.ceilings.end();
    Row& row = table.rows.emplace_back(
        Row{display_name(each.job), format_gb_per_second(each.rate), routes_of(each.routes),
            is_known ? display_name(each.slowest_hop) : "unknown",
            is_known ? fmt::format("{:.2f}", each.rate / ceiling->second.rate()) : ""});
    if (each.model_seconds) row.push_back(format_time(*each.model_seconds));
  }
  return table;
}

Table ceiling_table(const Survey& survey) {
  Table table{"Ceilings", {"hop", "GB/s", "block", "depth"}, "<>>>"};
  for (const auto& [key, each] : survey.ceilings) {
    table.rows.push_back({display_name(key), format_gb_per_second(each.rate()),
                          blocks_of(each.workload), std::to_string(each.workload.depth)});
  }
  return table;
}

Table knee_table(const Survey& survey) {
  Table table{"Knees: from this depth on, more only adds latency",
              {"hop", "access", "block", "depth", "GB/s", "p99", "deepest", "GB/s", "p99"},
              "<<>>>>>>>"};
  for (const auto& [at, deepest, is_reached] : survey.knees) {
    table.rows.push_back({display_name(at.subject), access_of(at), blocks_of(at.workload),
                          fmt::format("{}{}", at.workload.depth, is_reached ? "" : " or more"),
                          format_gb_per_second(at.rate()), format_time(at.p99),
                          std::to_string(deepest.workload.depth),
                          format_gb_per_second(deepest.rate()), format_time(deepest.p99)});
  }
  return table;
}

Table measurement_table(const BenchResult& result) {
  Table table{"Measurements",
              {result.is_job_file ? "job" : "hop or route", "access", "block", "depth", "GB/s",
               "p50", "p95", "p99", "CPU s/GB", "ran as"},
              "<<>>>>>>><"};
  for (const Measurement& each : result.survey.measurements) {
    table.rows.push_back(
        {result.is_job_file ? each.subject : subject_of(each), access_of(each),
         blocks_of(each.workload), std::to_string(each.workload.depth),
         format_gb_per_second(each.rate()), format_time(each.p50), format_time(each.p95),
         format_time(each.p99),
         fmt::format("{:.3f}", each.cpu_seconds / static_cast<double>(each.bytes) * 1e9),
         routes_of(each.routes)});
  }
  return table;
}

Row summarize_jobs(const BenchResult& result) {
  double rate = 0;
  for (const Measurement& each : result.survey.measurements) rate += each.rate();
  Row lines{fmt::format("The jobs of {} ran at once on {}, at {} GB/s in all.", result.path,
                        result.device, format_gb_per_second(rate))};
  if (!result.ignored.empty()) {
    lines.push_back(
        fmt::format("These keys change nothing here: {}.", fmt::join(result.ignored, ", ")));
  }
  return lines;
}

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

Json describe_measurement(const Measurement& each) {
  const Workload& load = each.workload;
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
  const Survey& survey = result.survey;
  Json ceilings = Json::object();
  for (const auto& [key, each] : survey.ceilings) ceilings[key] = describe_measurement(each);
  Json jobs = Json::object();
  for (const JobResult& each : survey.jobs) {
    jobs[each.job] = {
        {"rate", each.rate},
        {"routes", by_route(each.routes)},
        {"slowest_hop", each.slowest_hop.empty() ? Json() : Json(each.slowest_hop)},
        {"bottleneck", each.is_hop_bound ? Json(each.slowest_hop) : Json()},
        {"predicted_seconds", each.model_seconds ? Json(*each.model_seconds) : Json()}};
  }
  Json packed{{"ratio", survey.decoder.ratio},
              {"decoder", survey.decoder.is_on_gpu ? "gpu" : "cpu"},
              {"max_load_rate", survey.decoder.packed_rate}};
  for (const auto& [job, rate, seconds] : survey.packed)
    packed[job] = {{"rate", rate}, {"predicted_seconds", seconds ? Json(*seconds) : Json()}};
  Json knees = Json::array();
  for (const tools::bench::Knee& knee : survey.knees) {
    knees.emplace_back(describe_measurement(knee.at))["reached"] = knee.is_reached;
  }
  return {{"mount", survey.mount},
          {"file_system", survey.file_system},
          {"scratch_bytes", survey.file_size},
          {"model_bytes", result.model ? Json(result.model->bytes) : Json()},
          {"jobs", jobs},
          {"packed", packed},
          {"ceilings", ceilings},
          {"knees", knees},
          {"tuning", survey.tuning},
          {"unavailable", survey.unavailable}};
}

}  // namespace

std::string format_block(std::uint64_t bytes) {
  if (bytes % (1U << 20U) == 0) return fmt::format("{} MiB", bytes >> 20U);
  return bytes % 1024 == 0 ? fmt::format("{} KiB", bytes / 1024) : fmt::format("{} B", bytes);
}

std::string subject_of(const Measurement& measurement) {
  if (measurement.routes.empty() || measurement.workload.writes)
    return display_name(measurement.subject);
  return measurement.subject + (measurement.warm ? ", warm" : ", cold");
}

std::vector<std::string> bench_summary(const BenchResult& result) {
  if (result.is_job_file) return summarize_jobs(result);
  Row lines;
  const Survey& survey = result.survey;
  lines.push_back(fmt::format("{} is on {} ({}). It was measured with {}, and {} of scratch.",
                              result.path, survey.mount, survey.file_system,
                              result.device == "cpu" ? "host memory" : result.device,
                              format_bytes(survey.file_size)));
  for (const JobResult& each : survey.jobs) {
    lines.push_back(
        each.is_hop_bound
            ? fmt::format("The bottleneck of a {} is the {}: {} GB/s.", display_name(each.job),
                          display_name(each.slowest_hop),
                          format_gb_per_second(survey.ceilings.at(each.slowest_hop).rate()))
            : fmt::format("The bottleneck of a {} is no hop that was measured. Look to "
                          "the options, the cores, or "
                          "the cost of fresh memory and blocks.",
                          display_name(each.job)));
  }
  for (const auto& [job, rate, seconds] : survey.packed) {
    lines.push_back(fmt::format(
        "A {} of packed BF16 weights, decoded by the {}, would run at {} GB/s{}.",
        display_name(job), survey.decoder.is_on_gpu ? "GPU" : "CPU", format_gb_per_second(rate),
        seconds ? ", and take " + format_time(*seconds) : ""));
  }
  for (const auto& [subject, why] : survey.unavailable) {
    lines.push_back(fmt::format("Left out, '{}': {}", subject, why));
  }
  if (!result.config.empty()) {
    Row options;
    for (const auto& [key, value] : survey.tuning)
      options.push_back(fmt::format("{} {}", key, value));
    lines.push_back(fmt::format("{} now has {}. It is read where HEADRACE_CONFIG names it.",
                                result.config, fmt::join(options, ", ")));
  }
  return lines;
}

std::vector<Table> bench_tables(const BenchResult& result) {
  std::vector<Table> tables{job_table(result), ceiling_table(result.survey),
                            knee_table(result.survey), measurement_table(result)};
  std::erase_if(tables, [](const Table& table) { return table.rows.empty(); });
  return tables;
}

// The tables are printed in reverse, so that the most important stay visible in a terminal.
void print_tables(const BenchResult& result) {
  const std::vector<Table> tables = bench_tables(result);
  for (const Table& table : std::views::reverse(tables)) print_table(table);
  for (const std::string& line : bench_summary(result)) fmt::print("{}\n", printable(line));
}

Json bench_json(const BenchResult& result) {
  Json json{{"path", result.path}, {"device", result.device}};
  json.update(result.is_job_file ? Json{{"ignored", result.ignored}} : describe_survey(result));
  json["measurements"] = json_list(result.survey.measurements, describe_measurement);
  return json;
}

}  // namespace headrace::cli
