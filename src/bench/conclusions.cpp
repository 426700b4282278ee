#include "conclusions.hpp"

#include <algorithm>

#include "settings.hpp"

namespace headrace {

bool detail::is_same_series(const Measurement& a, const Measurement& b) {
  return a.subject == b.subject && a.warm == b.warm && a.workload.writes == b.workload.writes &&
         a.workload.random == b.workload.random && a.workload.block == b.workload.block;
}

namespace bench {
namespace {

using detail::Knee;
using detail::Measurement;

// Short runs on one drive differ by about this much.
constexpr double near_best = 0.9;

void tune_drive(const detail::Survey& survey, std::map<std::string, std::uint64_t>& options) {
  const Settings usual;
  const Knee* chosen = nullptr;
  // Copies to a GPU want chunks of the usual size at least, so only a clear gain changes it.
  for (const Knee& knee : survey.knees) {
    const auto& [writes, random, block] =
        std::tie(knee.at.workload.writes, knee.at.workload.random, knee.at.workload.block);
    if (knee.at.subject != "disk" || writes || random || block < usual.chunk_size) continue;
    const auto steady_rate = [](const Knee& of) {
      return std::min(of.at.rate(), of.deepest.rate());
    };
    if (chosen == nullptr ||
        steady_rate(knee) > 1.25 * std::max(chosen->at.rate(), chosen->deepest.rate())) {
      chosen = &knee;
    }
  }
  if (chosen == nullptr) return;
  // A chunk holds its place in the queue during its copy too, and a drive's latency varies.
  const std::uint64_t depth = std::max(8U, 2 * chosen->at.workload.depth);
  const std::uint64_t chunk = chosen->at.workload.block;
  options["chunk_size"] = chunk;
  options["queue_depth"] = depth;
  // Slots get half of the budget.
  options["pinned_budget"] = std::max(usual.pinned_budget, 2 * depth * chunk);
}

void tune_threads(const detail::Survey& survey, unsigned cores,
                  std::map<std::string, std::uint64_t>& options) {
  const auto best = survey.ceilings.find("page_cache_read");
  if (best == survey.ceilings.end()) return;
  double enough = 0.97 * best->second.rate();
  // Threads copy more slowly while the GPU reads the same memory.
  if (const auto link = survey.ceilings.find("link_to_gpu"); link != survey.ceilings.end()) {
    enough = std::min(enough, 1.5 * link->second.rate());
  }
  std::uint64_t threads = best->second.workload.depth;
  for (const Measurement& each : survey.measurements) {
    if (each.subject != "page_cache" || each.rate() < enough) continue;
    threads = std::min<std::uint64_t>(threads, each.workload.depth);
  }
  // The caller and the fences need a core each.
  options["threads"] =
      std::min(threads, std::max<std::uint64_t>(Settings().threads + 2, cores) - 2);
}

}  // namespace

std::vector<Knee> find_knees(std::span<const Measurement> measurements) {
  std::vector<Knee> knees;
  while (!measurements.empty()) {
    const Measurement& first = measurements.front();
    const auto end = std::ranges::find_if_not(
        measurements, [&](const Measurement& each) { return is_same_series(first, each); });
    const std::span series(measurements.begin(), end);
    measurements = measurements.subspan(series.size());
    if (series.size() < 3 || !first.routes.empty()) continue;
    const double best = std::ranges::max(series, {}, &Measurement::rate).rate();
    const auto at = std::ranges::find_if(
        series, [&](const Measurement& each) { return each.rate() >= near_best * best; });
    knees.push_back({*at, series.back(), at + 1 != series.end()});
  }
  return knees;
}

std::string bottleneck_of(const std::string& job,
                          const std::map<std::string, Measurement>& ceilings) {
  const char* storage = job == "warm_load" ? "page_cache_read" : "disk_read";
  if (job == "save") storage = "disk_write";
  if (!ceilings.contains(storage)) return "";
  const auto link = ceilings.find(job == "save" ? "link_from_gpu" : "link_to_gpu");
  const bool is_link = link != ceilings.end() && link->second.rate() < ceilings.at(storage).rate();
  return is_link ? link->first : storage;
}

std::map<std::string, std::uint64_t> tuning_for(const detail::Survey& survey, unsigned cores) {
  std::map<std::string, std::uint64_t> options;
  tune_drive(survey, options);
  tune_threads(survey, cores, options);
  return options;
}

}  // namespace bench
}  // namespace headrace
