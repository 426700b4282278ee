// Runs the jobs of a gdsio job file.
#include <sys/stat.h>

#include <future>
#include <list>

#include "engine/runtime.hpp"
#include "tools/bench/measure.hpp"
#include "util/error.hpp"
#include "util/files.hpp"

namespace headrace::tools::bench {
namespace {

std::uint64_t file_size(const BenchJob& job) { return job.workload.offset + job.workload.size; }

void check_space_for(std::span<const BenchJob> jobs) {
  std::map<dev_t, std::uint64_t> needed;
  for (const BenchJob& job : jobs) {
    struct stat status{};
    if (::stat(job.folder.c_str(), &status) != 0) {
      throw system_failure(job.folder.string(), "examine", errno);
    }
    check_scratch_space(job.folder, needed[status.st_dev] += file_size(job));
  }
}

Engine engine_for(std::span<const BenchJob> jobs) {
  std::uint64_t workers = 0;
  for (const BenchJob& job : jobs) workers += job.workload.depth;
  const node::Settings defaults = node::resolve_settings({});
  const std::uint64_t depth = std::clamp<std::uint64_t>(workers, defaults.queue_depth, 1024);
  const std::uint64_t pinned = std::min(2 * depth * defaults.chunk_size, 2048 * MiB);
  return Engine({.pinned_budget = std::max(defaults.pinned_budget, pinned), .queue_depth = depth});
}

Region random_memory(const Engine& engine, const BenchJob& job) {
  const std::uint64_t size =
      std::max(16 * MiB, worker_buffer_size(job.workload) * job.workload.depth);
  device::Device& device = Runtime::of(engine).pipeline(job.device).device();
  if (size > std::min(device.free_bytes(), node::available_host_memory()) / 2) {
    fail(ErrorKind::out_of_memory, "the job {} needs {} of buffers; lower bs or num_threads",
         quote(job.name), format_bytes(size));
  }
  const RandomMemory host(size);
  return DeviceLink(device, host.bytes()).device_memory();
}

// A job whose file has been written, and whose route has been chosen.
class PreparedJob {
 public:
  PreparedJob(const BenchJob& job, const Engine& engine)
      : job_(job),
        memory_(random_memory(engine, job)),
        file_(job.folder / "scratch", OpenMode::create, engine),
        route_(job.route) {
    for (std::uint64_t at = 0; at < file_size(job); at += memory_.size) {
      check_cancelled();
      file_.write(memory_.subrange(0, std::min(memory_.size, file_size(job) - at)), at).result();
    }
    while (route_ != Route::cached &&
           why_route_unavailable(file_, route_, job.workload.writes, memory_)) {
      route_ = route_ == Route::direct ? Route::staged : Route::cached;
    }
    if (route_ == Route::direct && job.registers_buffer)
      registration_ = file_.register_buffer(memory_);
    drop_from_page_cache(job.folder / "scratch");
  }

  Measurement run() const {
    Measurement result = measure_route(file_, route_, memory_, job_.workload);
    result.subject = job_.name;
    return result;
  }

 private:
  const BenchJob& job_;
  const Region memory_;
  const File file_;
  Route route_;
  std::shared_ptr<void> registration_;
};

}  // namespace

std::vector<Measurement> run_jobs(std::span<const BenchJob> jobs, const BenchProgress& progress) {
  check_space_for(jobs);
  const Engine engine = engine_for(jobs);
  double longest = 0;
  for (const BenchJob& job : jobs) {
    Runtime::of(engine).pipeline(job.device);  // fail for a missing GPU before writing anything
    longest = std::max(longest, job.workload.seconds);
  }
  std::list<PreparedJob> ready;
  const CancelScope preparing([&] { progress(0); });
  for (const BenchJob& job : jobs) ready.emplace_back(job, engine);

  const auto start = Clock::now();
  const double cpu_start = process_cpu_seconds();
  std::mutex mutex;
  const auto report_progress = [&] {
    const std::lock_guard lock(mutex);
    progress(longest == 0 ? 0 : in_seconds(Clock::now() - start) / longest);
  };
  std::vector<std::future<Measurement>> running;
  running.reserve(ready.size());
  for (const PreparedJob& job : ready) {
    running.push_back(std::async(std::launch::async, [&] {
      const CancelScope scope(report_progress);
      return job.run();
    }));
  }
  std::vector<Measurement> results;
  results.reserve(running.size());
  std::uint64_t bytes = 0;
  for (auto& each : running) bytes += results.emplace_back(each.get()).bytes;
  const double cost = (process_cpu_seconds() - cpu_start) / static_cast<double>(bytes);
  for (Measurement& result : results) result.cpu_seconds = cost * static_cast<double>(result.bytes);
  return results;
}

}  // namespace headrace::tools::bench
