// The order of a survey, and the sharing of its time.
#include <algorithm>

#include "conclusions.hpp"
#include "fail.hpp"
#include "headrace/detail/files.hpp"
#include "hops.hpp"
#include "mounts.hpp"
#include "runtime.hpp"
#include "scratch.hpp"
#include "scratch_model.hpp"
#include "sweeps.hpp"

namespace headrace {
namespace bench {
namespace {

using detail::Survey;
using detail::SurveyOptions;

constexpr std::uint64_t memory_size = greatest_depth * large_block;
constexpr std::uint64_t least_file = 32 * MiB;
constexpr std::uint64_t pilot_file = 128 * MiB;
constexpr std::uint64_t largest_file = 8192 * MiB;
// The shares of the time that each forecast may take, and that one pass over the file should.
constexpr double forecast_share = 0.09;
constexpr double pass_share = 0.04;
// A shared drive's rate drifts, so it is sampled throughout, in runs longer than the others.
constexpr std::size_t drive_samples = 7;
constexpr double drive_sample_weight = 3;

class Surveyor {
 public:
  explicit Surveyor(const SurveyOptions& options)
      : options_(options),
        link_(Runtime::of(engine_).pipeline(options.device).device(), host_.bytes()),
        model_(options, link_.device_memory(), room_, forecast_share * options.seconds, poll_) {}

  Survey run() {
    time_jobs();
    plan_warm_reads();
    const std::size_t first_cold = steps_.size();
    plan_cold_reads();
    plan_writes();
    // A write past the page cache would empty it.
    sample_drive(true, first_cold);
    sample_drive(false, 0);
    for (const Step& step : steps_) weight_left_ += step.weight;
    for (const Step& step : steps_) {
      const double left = options_.seconds - in_seconds(Clock::now() - start_);
      step.run(std::max(left / weight_left_, options_.seconds / 2000));
      weight_left_ -= step.weight;
    }
    for (auto& [key, samples] : drive_samples_) {
      const Measurement usual = median_of(std::move(samples));
      Measurement& ceiling = result_.ceilings.try_emplace(key, usual).first->second;
      ceiling = drive_ceiling(usual, ceiling);
    }
    result_.knees = find_knees(result_.measurements);
    for (detail::Forecast& each : result_.forecasts) {
      find_bottleneck(each, result_.ceilings);
      each.model_seconds = model_.predict(each);
    }
    result_.tuning = tuning_for(result_, cores_);
    return std::move(result_);
  }

 private:
  using Measure = std::function<Measurement(const Workload&)>;
  struct Step {
    double weight = 0;
    std::function<void(double seconds)> run;
  };

  std::uint64_t find_room() const {
    if (options_.file_size) return *options_.file_size;
    const std::uint64_t fits =
        std::min({largest_file, room_in(options_.folder) / 2, available_host_memory() / 4,
                  Runtime::of(engine_).pipeline(options_.device).device().free_bytes() / 2});
    return std::max(least_file, align_down(fits, MiB));
  }

  std::uint64_t choose_size() {
    if (options_.file_size) return room_;
    const double rate = model_.pilot_rate(std::min(room_, pilot_file));
    const auto suits = static_cast<std::uint64_t>(rate * pass_share * options_.seconds);
    return std::clamp(suits, least_file, room_);
  }

  void time_jobs() {
    const detail::Forecast save = model_.save(choose_size());
    // On a slow drive, a deep queue would take seconds to drain.
    most_in_flight_ = std::min(memory_size, static_cast<std::uint64_t>(save.rate / 4));
    store_ = Runtime::of(engine_).open(model_.path(), Opening::update);
    file_.emplace(model_.path(), OpenMode::update, engine_);
    result_.file_size = align_down(store_->traits().size, MiB);
    if (const auto mount = mount_of_device(read_mounts(), store_->traits().drive, model_.path())) {
      result_.mount = mount->point;
      result_.file_system = mount->type;
    }
    if (!store_->traits().in_memory) result_.forecasts.push_back(model_.load_cold());
    warm_up();
    result_.forecasts.push_back(model_.load_warm());
    result_.forecasts.push_back(save);
  }

  // One thread, in order, gives the page cache the large folios that a file usually has.
  void warm_up() {
    const Workload pass{.block = large_block,
                        .depth = 1,
                        .size = result_.file_size,
                        .most_bytes = result_.file_size};
    measure_page_cache(*store_, host_.bytes(), pass, poll_);
  }

  void plan_warm_reads() {
    if (!options_.device.is_host()) {
      const Measure link = [this](const Workload& load) { return link_.measure(load, poll_); };
      add_hop("link", "link_to_gpu", link_sweep(false), link);
      add_hop("link", "link_from_gpu", link_sweep(true), link);
    } else {
      result_.unavailable["link"] = "The device is the host.";
    }
    add_hop("page_cache", "page_cache_read", page_cache_sweep(cores_), [this](const auto& load) {
      return as_warm(measure_page_cache(*store_, host_.bytes(), load, poll_));
    });
    for (const Route route : {Route::cached, Route::mapped}) {
      add_route(route, false, memory_size,
                [this, route](const Workload& load) { return as_warm(by_route(route, load)); });
    }
  }

  void plan_cold_reads() {
    if (!store_->traits().in_memory) {
      add_route(Route::cached, false, most_in_flight_, [this](Workload load) {
        detail::drop_from_page_cache(model_.path());
        load.most_bytes = load.size;
        return by_route(Route::cached, load);
      });
      steps_.push_back({0, [this](double) { detail::drop_from_page_cache(model_.path()); }});
    }
    plan_uncached(false);
  }

  void plan_writes() {
    plan_uncached(true);
    add_route(Route::cached, true, most_in_flight_, [this](Workload load) {
      // The page cache takes far more in the time than the sync afterwards could write.
      for (const Measurement& raw : result_.measurements) {
        if (raw.subject != "disk" || !raw.workload.writes || raw.workload.block != load.block)
          continue;
        load.most_bytes = std::max(load.most_bytes, raw.bytes);
      }
      return by_route(Route::cached, load);
    });
  }

  void plan_uncached(bool writes) {
    if (const auto refusal = store_->uncached_refusal()) {
      result_.unavailable["disk"] = refusal->message;
    } else {
      add_hop("disk", disk_key(writes), disk_sweep(writes, most_in_flight_), by_disk_);
    }
    for (const Route route : {Route::staged, Route::direct}) {
      add_route(route, writes, most_in_flight_,
                [this, route](const Workload& load) { return by_route(route, load); });
    }
  }

  static const char* disk_key(bool writes) { return writes ? "disk_write" : "disk_read"; }

  void sample_drive(bool writes, std::size_t first_step) {
    if (store_->uncached_refusal()) return;
    const auto sample = [=, this](double seconds) {
      const Workload load = usual_workload(writes, most_in_flight_);
      const std::string key = disk_key(writes);
      drive_samples_[key].push_back(measure("disk", load, drive_sample_weight * seconds, by_disk_));
      drive_samples_[key + "_small_pages"].push_back(measure(
          "disk", load, seconds,
          [this](auto& same) { return measure_disk(*store_, small_pages_.bytes(), same, poll_); }));
    };
    const std::size_t span = steps_.size() - first_step;
    for (std::size_t i = drive_samples; i-- > 0;) {
      const std::size_t at = first_step + span * i / (drive_samples - 1);
      steps_.insert(steps_.begin() + static_cast<std::ptrdiff_t>(at),
                    {drive_sample_weight + 1, sample});
    }
  }

  static Measurement as_warm(Measurement measurement) {
    measurement.warm = true;
    return measurement;
  }

  Measurement by_route(Route route, const Workload& load) {
    return measure_route(*file_, route, link_.device_memory(), load, poll_);
  }

  Measurement measure(const std::string& subject, Workload load, double seconds,
                      const Measure& how) {
    load.size = result_.file_size;
    load.seconds = seconds;
    load.seed = ++runs_;
    Measurement result = how(load);
    result.subject = subject;
    return result;
  }

  void add_sweep(const std::string& subject, const Sweep& sweep, const Measure& how) {
    for (const Workload& load : sweep) {
      if (load.block > result_.file_size && subject != "link") continue;
      steps_.push_back({1, [=, this](double seconds) {
                          try {
                            result_.measurements.push_back(measure(subject, load, seconds, how));
                          } catch (const Error& error) {
                            // As where a mount has DMA only for large requests.
                            if (error.kind() != ErrorKind::route) throw;
                            result_.unavailable.try_emplace(subject, error.what());
                          }
                        }});
    }
  }

  void add_route(Route route, bool writes, std::uint64_t most_in_flight, const Measure& how) {
    const std::string subject(to_string(route));
    // This also starts the engine's threads and pins its slots. A trial write would empty the
    // cache.
    const Region& memory = link_.device_memory();
    if (auto why = route_refusal(*file_, route, false, memory.subrange(0, least_file))) {
      result_.unavailable[subject] = std::move(*why);
      return;
    }
    if (route == Route::direct && !registration_) registration_ = file_->register_buffer(memory);
    add_sweep(subject, route_sweep(writes, most_in_flight), how);
  }

  // The best of a sweep is partly luck, so its settings run again.
  void add_hop(const std::string& subject, const std::string& ceiling, const Sweep& sweep,
               const Measure& how) {
    add_sweep(subject, sweep, how);
    const auto confirm = [=, this, writes = sweep.front().writes](double seconds) {
      const Measurement* best = nullptr;
      for (const Measurement& each : result_.measurements) {
        if (each.subject != subject || each.workload.writes != writes || each.workload.random)
          continue;
        if (best == nullptr || each.rate() > best->rate()) best = &each;
      }
      if (best == nullptr) return;
      std::vector<Measurement> runs(3);
      for (auto& run : runs) run = measure(subject, best->workload, seconds, how);
      result_.ceilings[ceiling] = median_of(std::move(runs));
    };
    steps_.push_back({3, confirm});
  }

  const SurveyOptions& options_;
  const Clock::time_point start_ = Clock::now();
  const Poll poll_ = [this] {
    if (options_.progress) options_.progress(in_seconds(Clock::now() - start_) / options_.seconds);
  };
  const unsigned cores_ = cpu_allowance().usable;
  const Engine engine_{{.queue_depth = greatest_depth}};
  const RandomMemory host_{memory_size};
  const RandomMemory small_pages_{usual_depth * large_block, Pages::small};
  Link link_;
  const std::uint64_t room_ = find_room();  // for the scratch file
  ScratchModel model_;
  std::unique_ptr<Store> store_;
  std::optional<File> file_;
  std::shared_ptr<void> registration_;
  std::uint64_t most_in_flight_ = 0;
  const Measure by_disk_ = [this](const Workload& load) {
    return measure_disk(*store_, host_.bytes(), load, poll_);
  };

  std::vector<Step> steps_;
  double weight_left_ = 0;
  std::uint64_t runs_ = 0;
  std::map<std::string, std::vector<Measurement>> drive_samples_;
  Survey result_;
};

}  // namespace
}  // namespace bench

detail::Survey detail::survey(const SurveyOptions& options) {
  const std::uint64_t size = options.file_size.value_or(bench::least_file);
  if (size < bench::least_file) {
    fail(ErrorKind::argument, "the size is {}, but must be at least 32MiB", format_bytes(size));
  }
  bench::check_room(options.folder, size);
  return bench::Surveyor(options).run();
}

}  // namespace headrace
