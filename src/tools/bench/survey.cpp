// Plans the steps of a survey, and divides its time among them.
#include <algorithm>

#include "engine/runtime.hpp"
#include "node/mounts.hpp"
#include "tools/bench/conclusions.hpp"
#include "tools/bench/measure.hpp"
#include "tools/bench/scratch_model.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/files.hpp"

namespace headrace::tools::bench {
namespace {

// The workloads for one subject. Those of one series are adjacent, in order of depth.
using Sweep = std::vector<Workload>;

constexpr unsigned default_depth = 16;
constexpr unsigned max_depth = 64;
constexpr std::uint64_t large_block = 4 * MiB;
constexpr std::uint64_t memory_size = max_depth * large_block;
constexpr std::uint64_t min_file_size = 32 * MiB;
constexpr std::uint64_t pilot_file_size = 128 * MiB;
constexpr std::uint64_t max_file_size = 8192 * MiB;
// The fractions of the survey's time for each timed job, and for one pass over the file.
constexpr double job_share = 0.09;
constexpr double pass_share = 0.04;
// A shared drive's rate drifts, so it is sampled throughout the survey, in longer runs.
constexpr std::size_t drive_samples = 7;
constexpr double drive_sample_weight = 3;

using Blocks = std::initializer_list<std::uint64_t>;
using Depths = std::initializer_list<unsigned>;

const Blocks common_blocks{4 * KiB, 128 * KiB, large_block};

void add_workloads(Sweep& sweep, bool writes, bool random, Blocks blocks, Depths depths,
                   std::uint64_t max_in_flight = UINT64_MAX) {
  for (const std::uint64_t block : blocks) {
    for (const unsigned depth : depths) {
      if (depth == 1 || depth * block <= max_in_flight)
        sweep.push_back({writes, random, block, depth});
    }
  }
}

// In a sweep, no workload has more than `max_in_flight` bytes in flight, unless its depth is 1.
Sweep disk_sweep(bool writes, std::uint64_t max_in_flight) {
  Sweep sweep;
  const Depths few{1, 4, 16};
  if (writes) {
    add_workloads(sweep, true, false, common_blocks, few, max_in_flight);
    add_workloads(sweep, true, true, common_blocks, few, max_in_flight);
  } else {
    const Depths many{1, 2, 4, 8, 16, 32, max_depth};
    add_workloads(sweep, false, false, {128 * KiB, MiB, large_block, 16 * MiB}, many,
                  max_in_flight);
    add_workloads(sweep, false, true, common_blocks, {1, 4, 16, max_depth}, max_in_flight);
  }
  return sweep;
}

Sweep route_sweep(bool writes, std::uint64_t max_in_flight) {
  Sweep sweep;
  for (const bool random : {false, true})
    add_workloads(sweep, writes, random, common_blocks, {1, 16}, max_in_flight);
  return sweep;
}

// The way that the engine uses a drive by default.
Workload default_workload(bool writes, std::uint64_t max_in_flight) {
  const std::uint64_t depth =
      std::clamp<std::uint64_t>(max_in_flight / large_block, 1, default_depth);
  return {writes, false, large_block, static_cast<unsigned>(depth)};
}

Sweep page_cache_sweep(unsigned cores) {
  Sweep sweep;
  cores = std::min(cores, max_depth);
  for (unsigned threads = 1; threads < cores;
       threads += std::min(threads, threads < 16 ? 4U : 8U)) {
    sweep.push_back({false, false, large_block, threads});
  }
  sweep.push_back({false, false, large_block, cores});
  return sweep;
}

Sweep link_sweep(bool writes) {
  Sweep sweep;
  add_workloads(sweep, writes, false, {256 * KiB, large_block, 64 * MiB}, {8});
  return sweep;
}

class SurveyRunner {
 public:
  explicit SurveyRunner(const SurveyOptions& options)
      : options_(options),
        link_(Runtime::of(engine_).pipeline(options.device).device(), host_.bytes()),
        model_(options, link_.device_memory(), space_, job_share * options.seconds) {}

  Survey run() {
    const CancelScope scope([this] {
      if (options_.progress)
        options_.progress(in_seconds(Clock::now() - start_) / options_.seconds);
    });
    time_jobs();
    plan_warm_reads();
    const std::size_t first_cold = steps_.size();
    plan_cold_reads();
    plan_writes();
    // Sample writes only after the warm reads, because an O_DIRECT write evicts cached pages.
    sample_drive(true, first_cold);
    sample_drive(false, 0);
    double weight_left = 0;
    for (const Step& step : steps_) weight_left += step.weight;
    for (const Step& step : steps_) {
      const double left = options_.seconds - in_seconds(Clock::now() - start_);
      step.run(std::max(left / weight_left, options_.seconds / 2000));
      weight_left -= step.weight;
    }
    for (auto& [key, samples] : drive_samples_) {
      const Measurement defaults = median_of(std::move(samples));
      Measurement& ceiling = result_.ceilings.try_emplace(key, defaults).first->second;
      ceiling = drive_ceiling(defaults, ceiling);
    }
    result_.knees = find_knees(result_.measurements);
    for (JobResult& each : result_.jobs) {
      find_bottleneck(each, result_.ceilings);
      each.model_seconds = model_.predict(each);
      if (each.job != "save") result_.packed.push_back(predict_packed(each, result_.decoder));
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

  std::uint64_t find_space() const {
    if (options_.file_size) return *options_.file_size;
    const std::uint64_t fits = std::min(
        {max_file_size, scratch_space_in(options_.folder) / 2, node::available_host_memory() / 4,
         Runtime::of(engine_).pipeline(options_.device).device().free_bytes() / 2});
    return std::max(min_file_size, align_down(fits, MiB));
  }

  std::uint64_t choose_size() {
    if (options_.file_size) return space_;
    const double rate = model_.pilot_rate(std::min(space_, pilot_file_size));
    const auto suitable = static_cast<std::uint64_t>(rate * pass_share * options_.seconds);
    return std::clamp(suitable, min_file_size, space_);
  }

  void time_jobs() {
    const JobResult save = model_.save(choose_size());
    // On a slow drive, a deep queue would take seconds to drain.
    max_in_flight_ = std::min(memory_size, static_cast<std::uint64_t>(save.rate / 4));
    store_ = Runtime::of(engine_).open(storage::Location::local(model_.path()),
                                       storage::Opening::update);
    file_.emplace(model_.path(), OpenMode::update, engine_);
    result_.file_size = align_down(store_->traits().size, MiB);
    if (const auto mount =
            node::mount_of_device(node::read_mounts(), store_->traits().drive, model_.path())) {
      result_.mount = mount->point;
      result_.file_system = mount->type;
    }
    if (!store_->traits().in_memory) result_.jobs.push_back(model_.load_cold());
    warm_up();
    result_.jobs.push_back(model_.load_warm());
    result_.jobs.push_back(save);
    const FrameSample weights = sample_of_weights(result_.file_size);
    result_.decoder = try_decoder(Runtime::of(Engine::shared()).pipeline(options_.device),
                                  Codec::ans, {&weights, 1});
  }

  // Reads the file in order on one thread, which gives the page cache its usual large folios.
  void warm_up() {
    const Workload pass{.block = large_block,
                        .depth = 1,
                        .size = result_.file_size,
                        .max_bytes = result_.file_size};
    measure_page_cache(*store_, host_.bytes(), pass);
  }

  void plan_warm_reads() {
    if (!options_.device.is_host()) {
      const Measure link = [this](const Workload& load) { return link_.measure(load); };
      add_hop("link", "link_to_gpu", link_sweep(false), link);
      add_hop("link", "link_from_gpu", link_sweep(true), link);
    } else {
      result_.unavailable["link"] = "The device is the host.";
    }
    add_hop("page_cache", "page_cache_read", page_cache_sweep(cores_), [this](const auto& load) {
      return as_warm(measure_page_cache(*store_, host_.bytes(), load));
    });
    for (const Route route : {Route::cached, Route::mapped}) {
      add_route(route, false, memory_size,
                [this, route](const Workload& load) { return as_warm(by_route(route, load)); });
    }
  }

  void plan_cold_reads() {
    if (!store_->traits().in_memory) {
      add_route(Route::cached, false, max_in_flight_, [this](Workload load) {
        drop_from_page_cache(model_.path());
        load.max_bytes = load.size;
        return by_route(Route::cached, load);
      });
      steps_.push_back({0, [this](double) { drop_from_page_cache(model_.path()); }});
    }
    plan_uncached(false);
  }

  void plan_writes() {
    plan_uncached(true);
    add_route(Route::cached, true, max_in_flight_, [this](Workload load) {
      // Limit the bytes: the page cache would absorb far more than the final sync can write in
      // time.
      for (const Measurement& raw : result_.measurements) {
        if (raw.subject != "disk" || !raw.workload.writes || raw.workload.block != load.block)
          continue;
        load.max_bytes = std::max(load.max_bytes, raw.bytes);
      }
      return by_route(Route::cached, load);
    });
  }

  void plan_uncached(bool writes) {
    if (const auto refusal = store_->uncached_refusal()) {
      result_.unavailable["disk"] = refusal->message;
    } else {
      add_hop("disk", disk_key(writes), disk_sweep(writes, max_in_flight_), by_disk_);
    }
    for (const Route route : {Route::staged, Route::direct}) {
      add_route(route, writes, max_in_flight_,
                [this, route](const Workload& load) { return by_route(route, load); });
    }
  }

  static const char* disk_key(bool writes) { return writes ? "disk_write" : "disk_read"; }

  void sample_drive(bool writes, std::size_t first_step) {
    if (store_->uncached_refusal()) return;
    const auto sample = [=, this](double seconds) {
      const Workload load = default_workload(writes, max_in_flight_);
      const std::string key = disk_key(writes);
      drive_samples_[key].push_back(measure("disk", load, drive_sample_weight * seconds, by_disk_));
      drive_samples_[key + "_small_pages"].push_back(measure(
          "disk", load, seconds,
          [this](auto& same) { return measure_disk(*store_, small_pages_.bytes(), same); }));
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
    return measure_route(*file_, route, link_.device_memory(), load);
  }

  Measurement measure(const std::string& subject, Workload load, double seconds,
                      const Measure& method) {
    load.size = result_.file_size;
    load.seconds = seconds;
    load.seed = ++runs_;
    Measurement result = method(load);
    result.subject = subject;
    return result;
  }

  void add_sweep(const std::string& subject, const Sweep& sweep, const Measure& method) {
    for (const Workload& load : sweep) {
      if (load.block > result_.file_size && subject != "link") continue;
      steps_.push_back({1, [=, this](double seconds) {
                          try {
                            result_.measurements.push_back(measure(subject, load, seconds, method));
                          } catch (const Error& error) {
                            // For example, a mount may have DMA only for large requests.
                            if (error.kind() != ErrorKind::route) throw;
                            result_.unavailable.try_emplace(subject, error.what());
                          }
                        }});
    }
  }

  void add_route(Route route, bool writes, std::uint64_t max_in_flight, const Measure& method) {
    const std::string subject(to_string(route));
    // The trial also starts the engine's threads and pins its slots. It is a read, because a write
    // would evict cached pages.
    const Region& memory = link_.device_memory();
    if (auto why = why_route_unavailable(*file_, route, false, memory.subrange(0, min_file_size))) {
      result_.unavailable[subject] = std::move(*why);
      return;
    }
    if (route == Route::direct && !registration_) registration_ = file_->register_buffer(memory);
    add_sweep(subject, route_sweep(writes, max_in_flight), method);
  }

  // Adds a hop's sweep, and a step that repeats its best workload, since one best run is partly
  // luck.
  void add_hop(const std::string& subject, const std::string& ceiling, const Sweep& sweep,
               const Measure& method) {
    add_sweep(subject, sweep, method);
    const auto confirm = [=, this, writes = sweep.front().writes](double seconds) {
      const Measurement* best = nullptr;
      for (const Measurement& each : result_.measurements) {
        if (each.subject != subject || each.workload.writes != writes || each.workload.random)
          continue;
        if (best == nullptr || each.rate() > best->rate()) best = &each;
      }
      if (best == nullptr) return;
      std::vector<Measurement> runs(3);
      for (auto& run : runs) run = measure(subject, best->workload, seconds, method);
      result_.ceilings[ceiling] = median_of(std::move(runs));
    };
    steps_.push_back({3, confirm});
  }

  const SurveyOptions& options_;
  const Clock::time_point start_ = Clock::now();
  const unsigned cores_ = node::cpu_allowance().usable;
  const Engine engine_{{.queue_depth = max_depth}};
  const RandomMemory host_{memory_size};
  const RandomMemory small_pages_{default_depth * large_block, PageSize::small};
  DeviceLink link_;
  const std::uint64_t space_ = find_space();  // bytes available for the scratch file
  ScratchModel model_;
  std::unique_ptr<storage::Store> store_;
  std::optional<File> file_;
  std::shared_ptr<void> registration_;
  std::uint64_t max_in_flight_ = 0;
  const Measure by_disk_ = [this](const Workload& load) {
    return measure_disk(*store_, host_.bytes(), load);
  };

  std::vector<Step> steps_;
  std::uint64_t runs_ = 0;
  std::map<std::string, std::vector<Measurement>> drive_samples_;
  Survey result_;
};

}  // namespace

Survey survey(const SurveyOptions& options) {
  const std::uint64_t size = options.file_size.value_or(min_file_size);
  if (size < min_file_size) {
    fail(ErrorKind::argument, "the size is {}, but must be at least 32MiB", format_bytes(size));
  }
  check_scratch_space(options.folder, size);
  return SurveyRunner(options).run();
}

}  // namespace headrace::tools::bench
