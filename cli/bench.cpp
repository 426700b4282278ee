#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "bench_output.hpp"
#include "headrace/detail/files.hpp"
#include "headrace/detail/objects.hpp"
#include "headrace/headrace.hpp"
#include "load.hpp"
#include "scratch_folder.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

detail::ModelSize model_size_of(const std::string& model) {
  std::error_code ignored;
  if (const auto bytes = parse_bytes(model); bytes && !fs::exists(model, ignored)) return {*bytes};
  const Reader reader(model, {.device = DeviceId()});
  detail::ModelSize size{total_bytes(reader), reader.tensors().size()};
  try {
    const Reader checked(model, {.device = DeviceId(), .verify = Verify::always});
    size.has_checksums = true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::format && error.kind() != ErrorKind::checksum) throw;
  }
  return size;
}

void run_survey(const Arguments& arguments, const fs::path& folder, BenchResult& result) {
  const BenchArguments& own = arguments.bench;
  detail::SurveyOptions options{.device = device_from(arguments)};
  options.seconds = own.seconds.value_or(options.seconds);
  if (!own.size.empty()) options.file_size = size_from(own.size, "--size");
  if (!own.model.empty()) result.model = options.model = model_size_of(own.model);
  if (own.tune) {
    result.config = *own.tune;
    detail::check_config(result.config);
  }
  result.device = to_string(options.device);
  {
    const ScratchFolder scratch(folder);
    ProgressLine progress("Measuring");
    options.folder = scratch.path();
    options.progress = [&](double share) { progress.update(share); };
    result.survey = detail::survey(options);
  }
  check_interrupt();
}

void run_job_file(const Arguments& arguments, detail::JobFile file, BenchResult& result) {
  const BenchArguments& own = arguments.bench;
  if (own.tune || !own.model.empty() || !own.size.empty()) {
    throw Error(ErrorKind::argument, "--tune, --model and --size do not go with a job file");
  }
  std::list<ScratchFolder> scratch;
  std::vector<std::string> devices;
  for (detail::BenchJob& job : file.jobs) {
    if (!job.device.is_host() && (arguments.device != "auto" || gpu_count() == 0)) {
      job.device = device_from(arguments);
    }
    if (own.seconds) {
      job.workload.seconds = *own.seconds;
      job.workload.most_bytes = 0;
    }
    const std::string device = to_string(job.device);
    if (std::ranges::count(devices, device) == 0) devices.push_back(device);
    job.folder = scratch.emplace_back(job.folder.empty() ? "." : job.folder).path();
  }
  ProgressLine progress("Measuring");
  result.device = fmt::format("{}", fmt::join(devices, ","));
  result.ignored = file.ignored;
  result.survey.measurements =
      detail::run_jobs(file.jobs, [&](double share) { progress.update(share); });
  result.is_job_file = true;
}

}  // namespace

void run_bench(const Arguments& arguments) {
  const BenchArguments& own = arguments.bench;
  if (detail::names_url(arguments.path)) {
    throw Error(ErrorKind::argument,
                "bench measures a drive; for the rate of a URL, use 'headrace load'");
  }
  if (!own.html.empty()) detail::check_replaceable(own.html);
  catch_interrupts();
  BenchResult result{.path = arguments.path};
  std::error_code ignored;
  if (!fs::is_regular_file(arguments.path, ignored)) {
    run_survey(arguments, arguments.path, result);
  } else if (auto jobs = detail::read_job_file(arguments.path)) {
    run_job_file(arguments, std::move(*jobs), result);
  } else {
    run_survey(arguments, fs::canonical(arguments.path).parent_path(), result);
  }
  if (own.tune) detail::update_config(result.config, result.survey.tuning);
  if (!own.html.empty()) detail::replace_file(own.html, bench_page(result));
  arguments.json ? print_json(bench_json(result)) : print_tables(result);
}

}  // namespace headrace::cli
