// Files that people edit.
#include "node/settings.hpp"

#include <cstdlib>

#include "engine/sizing.hpp"
#include "fuzz.hpp"
#include "storage/cufile/config.hpp"
#include "storage/s3/aws_profile.hpp"
#include "tools/bench/bench.hpp"
#include "util/text.hpp"

namespace headrace::fuzz {
namespace {

class FileInVariable {
 public:
  FileInVariable(const char* name, std::string_view input) : name_(name), file_(input) {
    ::setenv(name_, file_.path().c_str(), 1);
  }
  ~FileInVariable() { ::unsetenv(name_); }

 private:
  const char* name_;
  MemoryFile file_;
};

void own_config(std::string_view input) {
  const FileInVariable file("HEADRACE_CONFIG", input);
  const node::Settings settings = node::resolve_settings({});
  const engine::Sizing sizing =
      engine::size_pipeline(settings, {.usable = 16, .online = 16}, std::nullopt);
  insist(sizing.threads > 0 && sizing.slots > 0 &&
             sizing.slots * sizing.slot_size <= settings.pinned_budget,
         "an engine has threads, and slots within its budget");
}

void cufile_config(std::string_view input) {
  const FileInVariable file("CUFILE_ENV_PATH_JSON", input);
  const storage::cufile::Config config;
  config.text("logging.level");
  config.flag("properties.allow_compat_mode");
  config.number("properties.max_direct_io_size_kb");
  config.list("denylist.mounts");
}

void aws_profile(std::string_view input) {
  const FileInVariable settings("AWS_CONFIG_FILE", input);
  const FileInVariable credentials("AWS_SHARED_CREDENTIALS_FILE", "");
  const std::string text = storage::s3::AwsProfile::read().config_text();
  for (const std::string_view line : split(text, '\n')) {
    insist(line.empty() || line.starts_with('[') || line.find(" = ") != std::string_view::npos,
           "a value is one line");
  }
}

}  // namespace

// The first byte says which of the three follows.
void config(std::string_view input) {
  if (input.starts_with('c')) return cufile_config(input.substr(1));
  if (input.starts_with('a')) return aws_profile(input.substr(1));
  own_config(input);
}

void job_file(std::string_view input) {
  const auto file = tools::bench::read_job_file(MemoryFile(input).path());
  if (!file) throw Error(ErrorKind::format, "it is no job file");
  for (const tools::bench::BenchJob& job : file->jobs) {
    const tools::bench::Workload& work = job.workload;
    insist(work.block > 0 && work.size >= work.block && work.depth > 0, "a job has work to do");
  }
}

}  // namespace headrace::fuzz
