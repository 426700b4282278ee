// The internal interface of the benchmark, which the command `headrace bench` uses.
//
// A hop is one piece of hardware measured without the engine: the drive, the page cache, or the
// link to the GPU. A ceiling is the best rate of a hop. A series is a set of measurements that
// differ only in depth. A survey measures the hops, the routes, and whole loads and saves, on a
// scratch file. All rates are in bytes per second.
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
#include "tools/decoder_trial.hpp"

namespace headrace::tools::bench {

/// An I/O pattern. `depth` workers run at once, and each makes one request at a time.
struct Workload {
  bool writes = false;
  bool random = false;
  std::uint64_t block = 0;
  unsigned depth = 1;

  std::uint64_t offset = 0;  ///< With `size`, the range of the file that is used.
  std::uint64_t size = 0;
  double seconds = 0;  ///< The run ends at this limit or at `max_bytes`. 0 means no limit.
  std::uint64_t max_bytes = 0;
  std::uint64_t seed = 0;
  std::uint64_t alignment = 0;  ///< Of random offsets. 0 means `block`.
  /// If not 0, the block size grows by this step up to `max_block`, and then starts again.
  std::uint64_t block_step = 0;
  std::uint64_t max_block = 0;
};

struct Measurement {
  /// What was measured: a hop ("disk", "page_cache" or "link"), a route, or a job by its name.
  std::string subject;
  Workload workload;
  bool warm = false;  ///< Whether it read from the page cache.

  std::uint64_t bytes = 0;
  std::uint64_t operations = 0;
  double seconds = 0;
  double cpu_seconds = 0;
  double p50 = 0;  ///< Request latency percentiles, in seconds.
  double p95 = 0;
  double p99 = 0;
  std::map<Route, std::uint64_t> routes;  ///< Bytes by the route taken. Empty for a hop.

  double rate() const { return static_cast<double>(bytes) / seconds; }
};

/// Whether two measurements differ only in depth.
inline bool is_same_series(const Measurement& a, const Measurement& b) {
  return a.subject == b.subject && a.warm == b.warm && a.workload.writes == b.workload.writes &&
         a.workload.random == b.workload.random && a.workload.block == b.workload.block;
}

/// The depth in a series beyond which more requests in flight only add latency.
struct Knee {
  Measurement at;
  Measurement deepest;
  bool is_reached = false;  ///< False if the rate was still rising at the greatest depth.
};

/// The result of a whole load or save of the scratch file.
struct JobResult {
  std::string job;  ///< "cold_load", "warm_load" or "save".
  double rate = 0;
  std::map<Route, std::uint64_t> routes;
  std::string slowest_hop;    ///< A key of Survey::ceilings. Empty if no hop was measured.
  bool is_hop_bound = false;  ///< Whether the job came near that hop's ceiling.
  std::optional<double> model_seconds;  ///< The predicted time for SurveyOptions::model.
};

/// A load of BF16 weights that are packed with `ans`, predicted from a JobResult and the decoder.
struct PackedPrediction {
  std::string job;  ///< "cold_load" or "warm_load".
  double rate = 0;
  std::optional<double> model_seconds;
};

struct ModelSize {
  std::uint64_t bytes = 0;
  std::uint64_t tensors = 0;  ///< 0 if unknown.
  bool has_checksums = false;
};

/// Called about 20 times a second with the fraction of the work that is done. Throw to stop.
using BenchProgress = std::function<void(double share)>;

struct SurveyOptions {
  std::filesystem::path folder;  ///< An empty folder, which the caller removes.
  DeviceId device;
  std::optional<std::uint64_t> file_size;  ///< If unset, chosen to suit the drive and `seconds`.
  double seconds = 40;
  std::optional<ModelSize> model;
  BenchProgress progress;
};

struct Survey {
  std::string mount;
  std::string file_system;
  std::uint64_t file_size = 0;
  /// The keys are "disk_read", "disk_write", "page_cache_read", "link_to_gpu" and "link_from_gpu",
  /// and the first two with the suffix "_small_pages".
  std::map<std::string, Measurement> ceilings;
  std::vector<Measurement> measurements;
  std::vector<Knee> knees;
  std::vector<JobResult> jobs;
  DecoderTrial decoder;
  std::vector<PackedPrediction> packed;
  std::map<std::string, std::string> unavailable;  ///< By subject, why it was not measured.
  std::map<std::string, std::uint64_t> tuning;     ///< Options that suit this node.
};

Survey survey(const SurveyOptions& options);

/// One section of a gdsio job file.
struct BenchJob {
  std::string name;
  std::filesystem::path folder;  ///< For the job's file, which the caller removes.
  DeviceId device;
  Route route = Route::direct;  ///< `direct` falls back to `staged`, and that to `cached`.
  bool registers_buffer = true;
  Workload workload;
};

struct JobFile {
  std::vector<BenchJob> jobs;
  std::vector<std::string> ignored;  ///< Keys that the file sets but that have no effect here.
};

/// Returns nothing if the file is not a job file. Throws, naming the line, if it is an invalid one.
std::optional<JobFile> read_job_file(const std::filesystem::path& path);

/// Runs all jobs concurrently. The process's CPU time is divided among them by their bytes.
std::vector<Measurement> run_jobs(std::span<const BenchJob> jobs, const BenchProgress& progress);

/// Throws if `update_config` would fail on this file.
void check_config(const std::filesystem::path& path);
/// Sets `options` in a config file and keeps its other keys. The file is replaced atomically.
void update_config(const std::filesystem::path& path,
                   const std::map<std::string, std::uint64_t>& options);

}  // namespace headrace::tools::bench
