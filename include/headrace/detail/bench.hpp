// What the command `headrace bench` is built on. It may change in any release.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/load.hpp"

namespace headrace::detail {

/// What is asked of a file. Each request waits for the last of its lane, and `depth` lanes run.
struct Workload {
  bool writes = false;
  bool random = false;
  std::uint64_t block = 0;
  unsigned depth = 1;

  std::uint64_t offset = 0;  ///< With `size`, the part of the file that it keeps to.
  std::uint64_t size = 0;
  double seconds = 0;  ///< It ends at the first of these two that is not 0.
  std::uint64_t most_bytes = 0;
  std::uint64_t seed = 0;
  std::uint64_t alignment = 0;  ///< Of random offsets; 0 means the block.
  /// Where not 0, blocks grow by this step up to `largest_block`, and then start again.
  std::uint64_t block_step = 0;
  std::uint64_t largest_block = 0;
};

struct Measurement {
  /// A hop, which is "disk", "page_cache" or "link"; a route; or a job's name.
  std::string subject;
  Workload workload;
  bool warm = false;  ///< Whether it read from the page cache.

  std::uint64_t bytes = 0;
  std::uint64_t operations = 0;
  double seconds = 0;
  double cpu_seconds = 0;
  double p50 = 0;  ///< Of a request, in seconds.
  double p95 = 0;
  double p99 = 0;
  std::map<Route, std::uint64_t> routes;  ///< That really ran. A hop has none.

  /// In bytes a second, as are all rates here.
  double rate() const { return static_cast<double>(bytes) / seconds; }
};

/// Whether they differ only in depth.
bool is_same_series(const Measurement& a, const Measurement& b);

/// The depth from which more only adds latency.
struct Knee {
  Measurement at;
  Measurement deepest;
  bool is_reached = false;  ///< False where the rate still rose at the greatest depth.
};

/// A whole load or save of the scratch file.
struct Forecast {
  std::string job;  ///< "cold_load", "warm_load" or "save".
  double rate = 0;
  std::map<Route, std::uint64_t> routes;
  std::string slowest_hop;  ///< On its way, by its key in `ceilings`; empty if none was measured.
  bool is_held_by_hop = false;  ///< Whether it came near that ceiling.
  std::optional<double> model_seconds;
};

struct ModelSize {
  std::uint64_t bytes = 0;
  std::uint64_t tensors = 0;  ///< 0 where that is not known.
  bool has_checksums = false;
};

/// Is told how much of the work is done, about 20 times a second. Throw from it to stop.
using BenchProgress = std::function<void(double share)>;

struct SurveyOptions {
  std::filesystem::path folder;  ///< An empty one, which the caller removes.
  DeviceId device;
  std::optional<std::uint64_t> file_size;  ///< Unset suits it to the drive and the time.
  double seconds = 40;
  std::optional<ModelSize> model;
  BenchProgress progress;
};

struct Survey {
  std::string mount;
  std::string file_system;
  std::uint64_t file_size = 0;
  /// By "disk_read", "disk_write", "page_cache_read", "link_to_gpu" and "link_from_gpu";
  /// and the first two again with "_small_pages".
  std::map<std::string, Measurement> ceilings;
  std::vector<Measurement> measurements;
  std::vector<Knee> knees;
  std::vector<Forecast> forecasts;
  std::map<std::string, std::string> unavailable;  ///< Why a subject was left out.
  std::map<std::string, std::uint64_t> tuning;     ///< Options that suit this node.
};

Survey survey(const SurveyOptions& options);

/// A section of a gdsio job file.
struct BenchJob {
  std::string name;
  std::filesystem::path folder;  ///< It writes a file in it, which the caller removes.
  DeviceId device;
  Route route = Route::direct;  ///< `direct` gives way to `staged`, and that to `cached`.
  bool registers_buffer = true;
  Workload workload;
};

struct JobFile {
  std::vector<BenchJob> jobs;
  std::vector<std::string> ignored;  ///< The keys that were set, and that change nothing here.
};

/// Unset if the file is not meant as a job file. Throws, with the line, if it is a bad one.
std::optional<JobFile> read_job_file(const std::filesystem::path& path);

/// Runs them all at once. They share the process's CPU time by their bytes.
std::vector<Measurement> run_jobs(std::span<const BenchJob> jobs, const BenchProgress& progress);

/// Throws if `update_config` would.
void check_config(const std::filesystem::path& path);
/// Sets these keys in a config file, and keeps its others. It is replaced whole or not at all.
void update_config(const std::filesystem::path& path,
                   const std::map<std::string, std::uint64_t>& options);

}  // namespace headrace::detail
