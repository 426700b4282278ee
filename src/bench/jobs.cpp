// Running the jobs of a job file.
#include <sys/stat.h>

#include <future>
#include <list>

#include "fail.hpp"
#include "headrace/detail/files.hpp"
#include "hops.hpp"
#include "runtime.hpp"
#include "scratch.hpp"

namespace headrace::detail {
namespace {

using namespace bench;

std::uint64_t file_size(const BenchJob& job) { return job.workload.offset + job.workload.size; }

void check_room_for(std::span<const BenchJob> jobs) {
  std::map<dev_t, std::uint64_t> needed;
  for (const BenchJob& job : jobs) {
    struct stat facts{};
    if (::stat(job.folder.c_str(), &facts) != 0) {
      throw system_failure(job.folder.string(), "examine", errno);
    }
    check_room(job.folder, needed[facts.st_dev] += file_size(job));
  }
}

Engine engine_for(std::span<const BenchJob> jobs) {
  std::uint64_t lanes = 0;
  for (const BenchJob& job : jobs) lanes += job.workload.depth;
  const Settings usual = resolve({});
  const std::uint64_t depth = std::clamp<std::uint64_t>(lanes, usual.queue_depth, 1024);
  const std::uint64_t pinned = std::min(2 * depth * usual.chunk_size, 2048 * MiB);
  return Engine({.pinned_budget = std::max(usual.pinned_budget, pinned), .queue_depth = depth});
}

Region random_memory(const Engine& engine, const BenchJob& job) {
  const std::uint64_t size = std::max(16 * MiB, lane_size(job.workload) * job.workload.depth);
  Device& device = Runtime::of(engine).pipeline(job.device).device();
  if (size > std::min(device.free_bytes(), available_host_memory()) / 2) {
    fail(ErrorKind::out_of_memory, "the job {} needs {} of buffers; lower bs or num_threads",
         quote(job.name), format_bytes(size));
  }
  const RandomMemory host(size);
  return Link(device, host.bytes()).device_memory();
}

// A job whose file is written.
class ReadyJob {
 public:
  ReadyJob(const BenchJob& job, const Engine& engine, const Poll& poll)
      : job_(job),
        memory_(random_memory(engine, job)),
        file_(job.folder / "scratch", OpenMode::create, engine),
        route_(job.route) {
    for (std::uint64_t at = 0; at < file_size(job); at += memory_.size) {
      poll();
      file_.write(memory_.subrange(0, std::min(memory_.size, file_size(job) - at)), at)
          .result(poll);
    }
    while (route_ != Route::cached && route_refusal(file_, route_, job.workload.writes, memory_)) {
      route_ = route_ == Route::direct ? Route::staged : Route::cached;
    }
    if (route_ == Route::direct && job.registers_buffer)
      registration_ = file_.register_buffer(memory_);
    drop_from_page_cache(job.folder / "scratch");
  }

  Measurement run(const Poll& poll) const {
    Measurement result = measure_route(file_, route_, memory_, job_.workload, poll);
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
  check_room_for(jobs);
  const Engine engine = engine_for(jobs);
  double longest = 0;
  for (const BenchJob& job : jobs) {
    Runtime::of(engine).pipeline(job.device);  // a GPU that is not there fails before any writing
    longest = std::max(longest, job.workload.seconds);
  }
  std::list<ReadyJob> ready;
  for (const BenchJob& job : jobs) ready.emplace_back(job, engine, [&] { progress(0); });

  const auto start = Clock::now();
  const double cpu_start = process_cpu_seconds();
  std::mutex mutex;
  const Poll poll = [&] {
    const std::lock_guard lock(mutex);
    progress(longest == 0 ? 0 : in_seconds(Clock::now() - start) / longest);
  };
  std::vector<std::future<Measurement>> running;
  running.reserve(ready.size());
  for (const ReadyJob& job : ready) {
    running.push_back(std::async(std::launch::async, [&] { return job.run(poll); }));
  }
  std::vector<Measurement> results;
  results.reserve(running.size());
  std::uint64_t bytes = 0;
  for (auto& each : running) bytes += results.emplace_back(each.get()).bytes;
  const double cost = (process_cpu_seconds() - cpu_start) / static_cast<double>(bytes);
  for (Measurement& result : results) result.cpu_seconds = cost * static_cast<double>(result.bytes);
  return results;
}

}  // namespace headrace::detail
