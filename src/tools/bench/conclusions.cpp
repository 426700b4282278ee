#include "tools/bench/conclusions.hpp"

#include <algorithm>
#include <cmath>

#include "node/settings.hpp"

namespace headrace::tools::bench {
namespace {

// Short runs on one drive vary by about 10%, so a rate within this fraction counts as the best.
constexpr double near_best = 0.9;
// Runs seldom vary by this factor, so a larger gain is taken as real.
constexpr double clear_gain = 1.25;

// The rate at which a series levels off. A small lead of the best run is noise, and is halved.
double plateau_rate(std::span<const Measurement> series) {
  std::vector<double> rates(series.size());
  std::ranges::transform(series, rates.begin(), &Measurement::rate);
  std::ranges::sort(rates, std::greater());
  return rates[0] > clear_gain * rates[1] ? rates[0] : (rates[0] + rates[1]) / 2;
}

void tune_drive(const Survey& survey, std::map<std::string, std::uint64_t>& options) {
  const node::Settings defaults;
  const Knee* chosen = nullptr;
  // Copies to a GPU need at least the default chunk size, and only a clear gain justifies more.
  for (const Knee& knee : survey.knees) {
    const Workload& load = knee.at.workload;
    if (knee.at.subject != "disk" || load.writes || load.random || load.block < defaults.chunk_size)
      continue;
    const double steady_rate = std::min(knee.at.rate(), knee.deepest.rate());
    if (chosen == nullptr ||
        steady_rate > clear_gain * std::max(chosen->at.rate(), chosen->deepest.rate())) {
      chosen = &knee;
    }
  }
  if (chosen == nullptr) return;
  // Double the knee's depth: a chunk also holds its queue slot during its copy, and drive latency
  // varies. A depth below the default gains nothing, and can lose 5%.
  const std::uint64_t depth =
      std::max(defaults.queue_depth, std::uint64_t{2} * chosen->at.workload.depth);
  const std::uint64_t chunk = chosen->at.workload.block;
  options["chunk_size"] = chunk;
  options["queue_depth"] = depth;
  // Slots get half of the budget.
  options["pinned_budget"] = std::max(defaults.pinned_budget, 2 * depth * chunk);
}

void tune_threads(const Survey& survey, unsigned cores,
                  std::map<std::string, std::uint64_t>& options) {
  // On a large node, leave one core for the caller and one for the thread that waits for fences.
  const std::uint64_t defaults = node::Settings().threads;
  std::uint64_t threads = cores <= defaults ? cores : std::max<std::uint64_t>(defaults, cores - 2);
  const auto link = survey.ceilings.find("link_to_gpu");
  const auto best = survey.ceilings.find("page_cache_read");
  const bool has_many = cores > defaults + 2 && best != survey.ceilings.end();
  double enough = has_many ? near_best * best->second.rate() : HUGE_VAL;
  // Threads copy more slowly while the GPU reads the same memory.
  if (link != survey.ceilings.end()) enough = std::min(enough, 1.5 * link->second.rate());
  for (const Measurement& each : survey.measurements) {
    if (each.subject != "page_cache" || each.rate() < enough) continue;
    threads = std::min<std::uint64_t>(threads, each.workload.depth);
  }
  options["threads"] = threads;
}

}  // namespace

Measurement median_of(std::vector<Measurement> runs) {
  std::ranges::sort(runs, {}, &Measurement::rate);
  return runs[runs.size() / 2];
}

Measurement drive_ceiling(const Measurement& defaults, const Measurement& best) {
  return best.rate() > clear_gain * defaults.rate() ? best : defaults;
}

std::vector<Knee> find_knees(std::span<const Measurement> measurements) {
  std::vector<Knee> knees;
  while (!measurements.empty()) {
    const Measurement& first = measurements.front();
    const auto end = std::ranges::find_if_not(
        measurements, [&](const Measurement& each) { return is_same_series(first, each); });
    const std::span series(measurements.begin(), end);
    measurements = measurements.subspan(series.size());
    if (series.size() < 3 || !first.routes.empty()) continue;
    const double best = plateau_rate(series);
    const auto at = std::ranges::find_if(
        series, [&](const Measurement& each) { return each.rate() >= near_best * best; });
    knees.push_back({*at, series.back(), at + 1 != series.end()});
  }
  return knees;
}

void find_bottleneck(JobResult& job, const std::map<std::string, Measurement>& ceilings) {
  constexpr double near_ceiling = 0.7;
  std::vector<std::string> hops{"disk_write", "link_from_gpu"};
  if (job.job != "save")
    hops = {job.job == "cold_load" ? "disk_read" : "page_cache_read", "link_to_gpu"};
  // The mapped route copies nothing from the page cache.
  if (job.routes.contains(Route::mapped)) hops.erase(hops.begin());
  std::erase_if(hops, [&](const std::string& hop) { return !ceilings.contains(hop); });
  if (hops.empty()) return;
  const auto rate_of = [&](const std::string& hop) { return ceilings.at(hop).rate(); };
  job.slowest_hop = std::ranges::min(hops, {}, rate_of);
  job.is_hop_bound = job.rate >= near_ceiling * rate_of(job.slowest_hop);
}

double predict_seconds(const JobResult& job, const ScratchTimes& times, std::uint64_t bytes) {
  const double scale = static_cast<double>(bytes) / static_cast<double>(times.bytes);
  if (job.job == "warm_load") return times.fixed_seconds + times.warm_seconds * scale;
  const double seconds = static_cast<double>(times.bytes) / job.rate;
  // The drive keeps working while the engine starts, and so hides much of that time.
  const double fixed = std::min(times.fixed_seconds, seconds / 8);
  return fixed + (seconds - fixed) * scale;
}

PackedPrediction predict_packed(const JobResult& job, const DecoderTrial& decoder) {
  PackedPrediction packed{job.job, decoder.predict(job.rate)};
  if (job.model_seconds) packed.model_seconds = *job.model_seconds * job.rate / packed.rate;
  return packed;
}

std::map<std::string, std::uint64_t> tuning_for(const Survey& survey, unsigned cores) {
  std::map<std::string, std::uint64_t> options;
  tune_drive(survey, options);
  tune_threads(survey, cores, options);
  return options;
}

}  // namespace headrace::tools::bench
