#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>

#include "child.hpp"
#include "headrace/detail/run_record.hpp"
#include "headrace/headrace.hpp"
#include "reporting.hpp"
#include "temporary_folder.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

fs::path find_drop_in() {
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  for (const auto* place : {"../libexec/headrace", "dropin"}) {
    const fs::path library = folder / place / "libcufile.so.0";
    if (fs::exists(library)) return fs::canonical(library);
  }
  throw Error(ErrorKind::not_found, "the drop-in is missing from " +
                                        (folder.parent_path() / "libexec/headrace").string() +
                                        "; install Headrace again");
}

void prepare_environment(const fs::path& folder, const fs::path& record) {
  fs::path library = find_drop_in();
  // LD_PRELOAD has no way to quote these.
  if (library.native().find_first_of(" :") != std::string::npos) {
    fs::create_symlink(library, folder / library.filename());
    library = folder / library.filename();
  }
  // Last, since a sanitizer's runtime has to come first.
  const char* others = std::getenv("LD_PRELOAD");
  const std::string before = others == nullptr || *others == '\0' ? "" : std::string(others) + ':';
  setenv("LD_PRELOAD", (before + library.string()).c_str(), 1);
  setenv(dropin::record_variable, record.c_str(), 1);
  // Left to itself, KvikIO avoids cuFile wherever NVIDIA's library would fail.
  setenv("KVIKIO_COMPAT_MODE", "OFF", 0);
}

struct Summary {
  Report report;
  std::uint64_t read = 0;
  std::uint64_t written = 0;
};

void add_reason(Report& report, const std::string& line) {
  const Json fields = Json::parse(line, nullptr, false);
  if (!fields.is_array() || fields.size() != 4) return;
  auto& list = fields[0] == "fallbacks" ? report.fallbacks : report.not_direct;
  const Reason reason{fields[1], printable(fields[2].get<std::string>()),
                      printable(fields[3].get<std::string>())};
  if (std::ranges::find(list, reason.code, &Reason::code) == list.end()) list.push_back(reason);
}

Summary read_record(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  dropin::Record record{};
  file.read(reinterpret_cast<char*>(&record), sizeof record);
  Summary summary{{}, record.bytes[0], record.bytes[1]};
  Report& report = summary.report;
  report.bytes = summary.read + summary.written;
  report.storage_bytes = record.storage_bytes;
  for (std::size_t route = 0; route < record.routes.size(); ++route) {
    if (record.routes.at(route) > 0)
      report.routes[static_cast<Route>(route)] = record.routes.at(route);
  }
  for (int bit = 0; bit < 64; ++bit) {
    if ((record.devices >> bit & 1U) == 0) continue;
    if (!report.device.empty()) report.device += ',';
    report.device += to_string(bit == 0 ? DeviceId() : DeviceId::cuda(bit - 1));
  }
  for (std::string line; std::getline(file, line);) add_reason(report, line);
  return summary;
}

void tell(const Arguments& arguments, const Summary& summary, int status) {
  Json json = Json::parse(summary.report.to_json());
  json.update(
      {{"read_bytes", summary.read}, {"written_bytes", summary.written}, {"status", status}});
  const std::string text = json.dump(-1, ' ', true) + '\n';
  if (!arguments.report.empty() && !(std::ofstream(arguments.report) << text << std::flush)) {
    fmt::print(stderr, "headrace: cannot write the report to {}\n", printable(arguments.report));
  }
  if (arguments.json) return fmt::print(stderr, "{}", text);
  fmt::print(stderr, "headrace: through cuFile's interface, the program read {} and wrote {}\n{}",
             format_bytes(summary.read), format_bytes(summary.written),
             describe_routes(summary.report));
}

Ending run_and_tell(const Arguments& arguments) {
  if (!arguments.report.empty() && !std::ofstream(arguments.report, std::ios::app)) {
    throw Error(ErrorKind::storage, arguments.report + ": cannot be written", errno);
  }
  const TemporaryFolder folder("/tmp");
  const fs::path record = folder.path() / "record";
  if (!(std::ofstream(record) << std::string(sizeof(dropin::Record), '\0') << std::flush)) {
    throw Error(ErrorKind::storage, record.string() + ": cannot be written", errno);
  }
  prepare_environment(folder.path(), record);
  const Ending ending = run_child(arguments.program);
  Summary summary = read_record(record);
  summary.report.seconds = ending.seconds;
  summary.report.cpu_seconds = ending.cpu_seconds;
  tell(arguments, summary, ending.status);
  return ending;
}

}  // namespace

void run_program(const Arguments& arguments) {
  if (arguments.program.empty()) {
    throw Error(ErrorKind::argument, "give a program, as in 'headrace run -- PROGRAM ...'");
  }
  const Ending ending = run_and_tell(arguments);
  // A shell stops a loop only if its child died of the signal. Others would leave a core file.
  if (ending.signal == SIGINT || ending.signal == SIGTERM || ending.signal == SIGKILL) {
    sigset_t none;
    sigemptyset(&none);
    std::raise(ending.signal);
    sigprocmask(SIG_SETMASK, &none, nullptr);
  }
  std::exit(ending.status);
}

}  // namespace headrace::cli
