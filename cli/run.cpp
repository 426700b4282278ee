// `headrace run`: runs a program with the cuFile drop-in preloaded, and reports its transfers.
#include <fmt/core.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "engine/report_json.hpp"
#include "headrace/error.hpp"
#include "headrace/headrace.hpp"
#include "reporting.hpp"
#include "temporary_folder.hpp"
#include "terminal.hpp"
#include "tools/run_record.hpp"
#include "util/clock.hpp"
#include "util/reason.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

struct ChildExit {
  int status = 0;  // The exit status, or 128 plus the signal, as in a shell.
  int signal = 0;  // The signal that ended the child, or 0.
  double seconds = 0;
  double cpu_seconds = 0;
};

pid_t spawn(std::vector<std::string>& arguments, const sigset_t& mask) {
  std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(), [](auto& each) { return each.data(); });
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int code =
      posix_spawnp(&child, pointers[0], nullptr, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  if (code == 0) return child;
  throw Error(ErrorKind::not_found, arguments[0] + ": cannot start: " + std::strerror(code), code);
}

// Runs a program from the PATH with this process's environment and descriptors, and forwards
// signals to it. Throws if it cannot start.
ChildExit run_child(std::vector<std::string> arguments) {
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&awaited, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &awaited, &before);
  const auto start = Clock::now();
  const pid_t child = spawn(arguments, before);

  int status = 0;
  rusage usage{};
  while (wait4(child, &status, WNOHANG, &usage) == 0) {
    siginfo_t sent{};
    const int signal = sigwaitinfo(&awaited, &sent);
    // A signal from the terminal has already reached the child, which is in the same process group.
    if (signal > 0 && signal != SIGCHLD && sent.si_code != SI_KERNEL) kill(child, signal);
  }
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  return {signal != 0 ? 128 + signal : WEXITSTATUS(status), signal,
          in_seconds(Clock::now() - start),
          in_seconds(usage.ru_utime) + in_seconds(usage.ru_stime)};
}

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
  // LD_PRELOAD cannot quote spaces or colons, so use a link whose path has none.
  if (library.native().find_first_of(" :") != std::string::npos) {
    fs::create_symlink(library, folder / library.filename());
    library = folder / library.filename();
  }
  // The drop-in goes last, because a sanitizer's runtime must come first.
  const char* others = std::getenv("LD_PRELOAD");
  const std::string before = others == nullptr || *others == '\0' ? "" : std::string(others) + ':';
  setenv("LD_PRELOAD", (before + library.string()).c_str(), 1);
  setenv(dropin::record_variable, record.c_str(), 1);
  // By default KvikIO avoids cuFile wherever NVIDIA's library would fail.
  setenv("KVIKIO_COMPAT_MODE", "OFF", 0);
}

struct RunSummary {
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
  add_new(list, {reason});
}

RunSummary read_record(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  dropin::RunRecord record{};
  file.read(reinterpret_cast<char*>(&record), sizeof record);
  RunSummary summary{{}, record.bytes[0], record.bytes[1]};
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

void print_run_summary(const Arguments& arguments, const RunSummary& summary, int status) {
  Json json = engine::report_json(summary.report);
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

ChildExit run_and_report(const Arguments& arguments) {
  if (!arguments.report.empty() && !std::ofstream(arguments.report, std::ios::app)) {
    throw Error(ErrorKind::storage, arguments.report + ": cannot be written", errno);
  }
  const TemporaryFolder folder("/tmp");
  const fs::path record = folder.path() / "record";
  if (!(std::ofstream(record) << std::string(sizeof(dropin::RunRecord), '\0') << std::flush)) {
    throw Error(ErrorKind::storage, record.string() + ": cannot be written", errno);
  }
  prepare_environment(folder.path(), record);
  const ChildExit child_exit = run_child(arguments.program);
  RunSummary summary = read_record(record);
  summary.report.seconds = child_exit.seconds;
  summary.report.cpu_seconds = child_exit.cpu_seconds;
  print_run_summary(arguments, summary, child_exit.status);
  return child_exit;
}

}  // namespace

void run_program(const Arguments& arguments) {
  if (arguments.program.empty()) {
    throw Error(ErrorKind::argument, "give a program, as in 'headrace run -- PROGRAM ...'");
  }
  const ChildExit child_exit = run_and_report(arguments);
  // Die of the same signal, because only then does a shell stop its loop. Other signals would leave
  // a core file.
  if (child_exit.signal == SIGINT || child_exit.signal == SIGTERM || child_exit.signal == SIGKILL) {
    sigset_t none;
    sigemptyset(&none);
    std::raise(child_exit.signal);
    sigprocmask(SIG_SETMASK, &none, nullptr);
  }
  std::exit(child_exit.status);
}

}  // namespace headrace::cli
