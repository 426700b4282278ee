#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "bench_output.hpp"
#include "plot.hpp"

namespace headrace::cli {
namespace {

using detail::Measurement;
using Filter = std::function<bool(const Measurement&)>;

constexpr std::string_view head = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>headrace bench</title><style>
:root { color-scheme: light dark; --rule: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
body > p { margin: .3rem 0; overflow-wrap: anywhere; }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .4rem; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid var(--rule); }
.number { text-align: right; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); gap: 1.5rem; margin-top: 2rem; }
figure { margin: 0; }
figcaption { font-weight: 600; }
figure p { margin: 0; font-size: 13px; text-align: center; }
figure span { white-space: nowrap; margin: 0 .3rem; }
figure i { display: inline-block; width: 1rem; height: .25rem; margin: 0 .3rem .2rem 0; background: currentColor; }
text { font-size: 12px; fill: currentColor; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; }
circle { fill: currentColor; }
.marked { fill: Canvas; stroke: currentColor; stroke-width: 2.5; }
.c0 { color: #1f83c4; } .c1 { color: #e69f00; } .c2 { color: #009e73; }
.c3 { color: #cc79a7; } .c4 { color: #d55e00; } .c5 { color: #888; }
</style></head><body><h1>headrace bench</h1>
)";

std::string html_of(const Table& table) {
  const auto row_of = [&](const std::vector<std::string>& cells, const char* tag) {
    std::string text = "<tr>";
    for (std::size_t i = 0; i < cells.size(); ++i) {
      text +=
          fmt::format("<{0}{1}>{2}</{0}>", tag,
                      table.alignment[i] == '>' ? R"( class="number")" : "", html_text(cells[i]));
    }
    return text + "</tr>\n";
  };
  std::string rows = row_of(table.headings, "th");
  for (const auto& row : table.rows) rows += row_of(row, "td");
  return fmt::format("<h2>{}</h2><div class=\"table\"><table>\n{}</table></div>\n",
                     html_text(table.title), rows);
}

void add_point(Plot& plot, const std::string& line_name, Point point) {
  auto line = std::ranges::find(plot.lines, line_name, &Line::name);
  if (line == plot.lines.end()) line = plot.lines.insert(line, {line_name});
  line->points.push_back(std::move(point));
}

// A line for each block size.
Plot by_depth(const detail::Survey& survey, const std::string& title, bool shows_latency,
              const Filter& wanted) {
  Plot plot{title, "requests in flight; a ring marks the knee",
            shows_latency ? "ms, 99th percentile" : "GB/s", shows_latency};
  for (const Measurement& each : survey.measurements) {
    if (!wanted(each)) continue;
    const unsigned depth = each.workload.depth;
    const bool is_knee = std::ranges::any_of(survey.knees, [&](const detail::Knee& knee) {
      return knee.is_reached && is_same_series(knee.at, each) && knee.at.workload.depth == depth;
    });
    add_point(plot, format_block(each.workload.block),
              {static_cast<double>(depth), std::to_string(depth),
               shows_latency ? each.p99 * 1e3 : each.rate() / 1e9, is_knee});
  }
  return plot;
}

// A line for each subject, of its best rate at any depth.
Plot by_block(const detail::Survey& survey, const std::string& title, const Filter& wanted) {
  Plot plot{title, "block", "GB/s"};
  for (const Measurement& each : survey.measurements) {
    const auto is_better = [&](const Measurement& other) {
      return is_same_series(each, other) && other.rate() > each.rate();
    };
    if (!wanted(each) || std::ranges::any_of(survey.measurements, is_better)) continue;
    const char* way = each.workload.writes ? "from the GPU" : "to the GPU";
    add_point(plot, each.subject == "link" ? way : subject_of(each),
              {static_cast<double>(each.workload.block), format_block(each.workload.block),
               each.rate() / 1e9});
  }
  return plot;
}

Filter hop(const char* subject, bool writes, bool random) {
  return [=](const Measurement& each) {
    return each.subject == subject && each.workload.writes == writes &&
           each.workload.random == random;
  };
}

Filter routes(bool writes, bool warm) {
  return [=](const Measurement& each) {
    return (!each.routes.empty() || each.subject == "disk") && !each.workload.random &&
           each.workload.writes == writes && each.warm == warm;
  };
}

std::vector<Plot> plots_of_survey(const detail::Survey& survey) {
  return {by_depth(survey, "Drive, sequential reads", false, hop("disk", false, false)),
          by_depth(survey, "Their latency", true, hop("disk", false, false)),
          by_depth(survey, "Drive, random reads", false, hop("disk", false, true)),
          by_depth(survey, "Their latency", true, hop("disk", false, true)),
          by_depth(survey, "Drive, sequential writes", false, hop("disk", true, false)),
          by_depth(survey, "Drive, random writes", false, hop("disk", true, true)),
          by_depth(survey, "Page cache, a thread for each read", false,
                   hop("page_cache", false, false)),
          by_block(survey, "Link", [](const auto& each) { return each.subject == "link"; }),
          by_block(survey, "Routes beside the drive, cold sequential reads", routes(false, false)),
          by_block(survey, "Routes, warm sequential reads", routes(false, true)),
          by_block(survey, "Routes beside the drive, sequential writes", routes(true, false))};
}

std::vector<Plot> plots_of_jobs(const detail::Survey& survey) {
  Plot plot{"Latency", "percentile", "ms", true};
  for (const Measurement& job : survey.measurements) {
    plot.lines.push_back(
        {job.subject,
         {{1, "50", job.p50 * 1e3}, {2, "95", job.p95 * 1e3}, {4, "99", job.p99 * 1e3}}});
  }
  return {plot};
}

}  // namespace

std::string bench_page(const BenchResult& result) {
  std::string page(head);
  for (const std::string& line : bench_summary(result)) page += "<p>" + html_text(line) + "</p>\n";
  const std::vector<Table> tables = bench_tables(result);
  const std::size_t above_plots = std::min<std::size_t>(2, tables.size());
  for (const Table& table : std::span(tables).first(above_plots)) page += html_of(table);
  page += "<div class=\"plots\">\n";
  for (const Plot& plot : (result.is_job_file ? plots_of_jobs : plots_of_survey)(result.survey)) {
    page += figure_of(plot);
  }
  page += "</div>\n";
  for (const Table& table : std::span(tables).subspan(above_plots)) page += html_of(table);
  return page + "</body></html>\n";
}

}  // namespace headrace::cli
