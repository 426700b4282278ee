// The commands that examine a node: `doctor` and `bench`.
#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "bench_output.hpp"
#include "commands.hpp"
#include "headrace/headrace.hpp"
#include "storage/location.hpp"
#include "temporary_folder.hpp"
#include "terminal.hpp"
#include "tools/doctor/doctor.hpp"
#include "util/files.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

tools::bench::ModelSize model_size_of(const std::string& model) {
  std::error_code ignored;
  if (const auto bytes = parse_bytes(model); bytes && !fs::exists(model, ignored)) return {*bytes};
  const Reader reader(model, {.device = DeviceId()});
  tools::bench::ModelSize size{total_bytes(reader), reader.tensors().size()};
  try {
    const Reader checked(model, {.device = DeviceId(), .verify = Verify::always});
    size.has_checksums = true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::format && error.kind() != ErrorKind::checksum) throw;
  }
  return size;
}

void run_survey(const Arguments& arguments, const fs::path& folder, BenchResult& result) {
  const BenchArguments& specific = arguments.bench;
  tools::bench::SurveyOptions options{.device = device_from(arguments)};
  options.seconds = specific.seconds.value_or(options.seconds);
  if (!specific.size.empty()) options.file_size = size_from(specific.size, "--size");
  if (!specific.model.empty()) result.model = options.model = model_size_of(specific.model);
  if (specific.tune) {
    result.config = *specific.tune;
    tools::bench::check_config(result.config);
  }
  result.device = to_string(options.device);
  {
    const ScratchFolder scratch(folder);
    ProgressLine progress("Measuring");
    options.folder = scratch.path();
    options.progress = [&](double share) { progress.update(share); };
    result.survey = tools::bench::survey(options);
  }
  check_interrupt();
}

void run_job_file(const Arguments& arguments, tools::bench::JobFile file, BenchResult& result) {
  const BenchArguments& specific = arguments.bench;
  if (specific.tune || !specific.model.empty() || !specific.size.empty()) {
    throw Error(ErrorKind::argument, "--tune, --model and --size do not go with a job file");
  }
  std::list<ScratchFolder> scratch;
  std::vector<std::string> devices;
  for (tools::bench::BenchJob& job : file.jobs) {
    if (!job.device.is_host() && (arguments.device != "auto" || gpu_count() == 0)) {
      job.device = device_from(arguments);
    }
    if (specific.seconds) {
      job.workload.seconds = *specific.seconds;
      job.workload.max_bytes = 0;
    }
    const std::string device = to_string(job.device);
    if (std::ranges::count(devices, device) == 0) devices.push_back(device);
    job.folder = scratch.emplace_back(job.folder.empty() ? "." : job.folder).path();
  }
  ProgressLine progress("Measuring");
  result.device = fmt::format("{}", fmt::join(devices, ","));
  result.ignored = file.ignored;
  result.survey.measurements =
      tools::bench::run_jobs(file.jobs, [&](double share) { progress.update(share); });
  result.is_job_file = true;
}

// Chooses the GPU without starting CUDA, because CUDA may be what hangs.
int gpu_to_try(const std::string& device) {
  if (device == "auto" || device == "cuda") return 0;
  const DeviceId chosen = DeviceId::parse(device);
  if (chosen.is_host()) throw Error(ErrorKind::argument, "--device must be a GPU, such as cuda:0");
  return chosen.ordinal();
}

tools::doctor::DoctorRequest doctor_request(const Arguments& arguments) {
  const DoctorArguments& specific = arguments.doctor;
  tools::doctor::DoctorRequest request{{"/proc/self/exe", specific.deadline, check_interrupt},
                                       arguments.path.empty() ? "." : arguments.path,
                                       gpu_to_try(arguments.device),
                                       specific.topology,
                                       specific.from,
                                       specific.capture};
  if (!specific.consumer.empty())
    request.consumer_rate = rate_from(specific.consumer, "--consumer-rate");
  return request;
}

}  // namespace

void run_bench(const Arguments& arguments) {
  const BenchArguments& specific = arguments.bench;
  if (storage::Location::is_url(arguments.path)) {
    throw Error(ErrorKind::argument,
                "bench measures a drive; for the rate of a URL, use 'headrace load'");
  }
  if (!specific.html.empty()) check_replaceable(specific.html);
  catch_interrupts();
  BenchResult result{.path = arguments.path};
  std::error_code ignored;
  if (!fs::is_regular_file(arguments.path, ignored)) {
    run_survey(arguments, arguments.path, result);
  } else if (auto jobs = tools::bench::read_job_file(arguments.path)) {
    run_job_file(arguments, std::move(*jobs), result);
  } else {
    run_survey(arguments, fs::canonical(arguments.path).parent_path(), result);
  }
  if (specific.tune) tools::bench::update_config(result.config, result.survey.tuning);
  if (!specific.html.empty()) replace_file(specific.html, bench_page(result));
  arguments.json ? print_json(bench_json(result)) : print_tables(result);
}

void run_doctor(const Arguments& arguments) {
  catch_interrupts();
  const auto [verdict, details] = tools::doctor::diagnose_node(doctor_request(arguments));
  if (arguments.json) {
    fmt::print("{}\n", verdict.to_json());
  } else {
    const std::size_t end = verdict.summary.find('\n');
    fmt::print("{}{}{}", bold(verdict.summary.substr(0, end)), verdict.summary.substr(end),
               details);
  }
  if (!arguments.require.empty() && verdict.direct != true) throw RequirementNotMet();
}

}  // namespace headrace::cli
