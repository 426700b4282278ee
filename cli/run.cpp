// `headrace run`: runs a program with the cuFile drop-in preloaded and with Python's hooks enabled,
// and reports its transfers.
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

#include "headrace/error.hpp"
#include "headrace/headrace.hpp"
#include "run_summary.hpp"
#include "telemetry/run_record.hpp"
#include "temporary_folder.hpp"
#include "util/clock.hpp"
#include "util/spawn.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

// Runs a program from the PATH with this process's environment and descriptors, and forwards
// signals to it. Throws if it cannot start.
ChildExit run_child(const std::vector<std::string>& arguments) {
  sigset_t awaited;
  sigset_t before;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&awaited, signal);
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &awaited, &before);
  const auto start = Clock::now();
  const pid_t child = spawn(arguments, {}, before);
  if (const int code = errno; child < 0)
    throw Error(ErrorKind::not_found, arguments[0] + ": cannot start: " + std::strerror(code),
                code);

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

// Joins two lists of paths, either of which may be null or empty.
std::string join_paths(const char* first, const char* second) {
  const std::string front = first == nullptr ? "" : first;
  const std::string back = second == nullptr ? "" : second;
  return front + (front.empty() || back.empty() ? "" : ":") + back;
}

void prepare_environment(const fs::path& folder, const fs::path& record) {
  fs::path library = find_drop_in();
  // These variables cannot quote spaces or colons, so use a link whose path has none.
  if (library.native().find_first_of(" :") != std::string::npos) {
    fs::create_directory_symlink(library.parent_path(), folder / "dropin");
    library = folder / "dropin" / library.filename();
  }
  // The drop-in goes last, because a sanitizer's runtime must come first.
  setenv("LD_PRELOAD", join_paths(std::getenv("LD_PRELOAD"), library.c_str()).c_str(), 1);
  // The drop-in's folder holds a sitecustomize.py, which enables the hooks.
  setenv("PYTHONPATH", join_paths(library.parent_path().c_str(), std::getenv("PYTHONPATH")).c_str(),
         1);
  setenv(telemetry::record_variable, record.c_str(), 1);
  // By default KvikIO avoids cuFile wherever NVIDIA's library would fail.
  setenv("KVIKIO_COMPAT_MODE", "OFF", 0);
}

ChildExit run_and_report(const Arguments& arguments) {
  if (!arguments.report.empty() && !std::ofstream(arguments.report, std::ios::app)) {
    throw Error(ErrorKind::storage, arguments.report + ": cannot be written", errno);
  }
  const TemporaryFolder folder("/tmp");
  const fs::path record = folder.path() / "record";
  if (!(std::ofstream(record) << std::string(sizeof(telemetry::RunRecord), '\0') << std::flush)) {
    throw Error(ErrorKind::storage, record.string() + ": cannot be written", errno);
  }
  prepare_environment(folder.path(), record);
  const ChildExit child_exit = run_child(arguments.program);
  print_run_summary(arguments, record, child_exit);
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
