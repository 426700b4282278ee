// The parent's side of the probe process (see probes.hpp).
#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "tools/doctor/probes.hpp"
#include "util/cancel.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"
#include "util/handles.hpp"
#include "util/spawn.hpp"
#include "util/text.hpp"

namespace headrace::tools::doctor {
namespace {

class ProbeProcess {
 public:
  explicit ProbeProcess(const std::vector<std::string>& arguments) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw system_failure("a pipe", "open", errno);
    lines_ = Descriptor(ends[0]);
    const Descriptor write_end(ends[1]);
    // Standard input is inherited, so that a topology can be piped in.
    id_ = spawn(arguments, {{facts_descriptor, write_end.get()}, {STDOUT_FILENO}, {STDERR_FILENO}});
    if (id_ < 0)
      throw system_failure(arguments[0], "start the command, which the doctor needs", errno);
  }
  ProbeProcess(const ProbeProcess&) = delete;
  ProbeProcess& operator=(const ProbeProcess&) = delete;

  // A child that is stuck in the kernel ignores SIGKILL, so it is abandoned after a second.
  ~ProbeProcess() {
    if (!has_ended()) ::kill(id_, SIGKILL);
    for (int tries = 0; tries < 500 && !has_ended(); ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  bool has_ended() {
    if (int status = 0; !status_ && ::waitpid(id_, &status, WNOHANG) != 0) status_ = status;
    return status_.has_value();
  }
  int status() const { return *status_; }

  // Appends the child's output to `text`, waiting up to 50 ms. Returns whether any arrived.
  bool read_into(std::string& text) const {
    pollfd ready{lines_.get(), POLLIN};
    if (::poll(&ready, 1, 50) <= 0) return false;
    std::array<char, 65536> block{};
    const ssize_t count = ::read(lines_.get(), block.data(), block.size());
    if (count > 0) text.append(block.data(), static_cast<std::size_t>(count));
    if (count == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return count > 0;
  }

 private:
  pid_t id_ = 0;
  Descriptor lines_;
  std::optional<int> status_;
};

Facts parse_line(std::string_view line) {
  if (!line.starts_with(error_mark)) return parse_facts(line, "the doctor's other process");
  const auto words = split(line, ' ');
  throw Error(static_cast<ErrorKind>(parse_number<std::uint8_t>(words.at(1)).value_or(0)),
              {words.at(3).begin(), line.end()}, parse_number<int>(words.at(2)).value_or(0));
}

void record_exit(Facts& facts, ProbeProcess& child, double deadline) {
  if (!child.has_ended()) {
    facts.ending = "hung";
    facts.ending_detail = fmt::format("for {:g} s", deadline);
  } else if (WIFSIGNALED(child.status())) {
    facts.ending = "crashed";
    facts.ending_detail = fmt::format("({})", strsignal(WTERMSIG(child.status())));
  } else {
    facts.ending = "exited";
    facts.ending_detail = fmt::format("with status {}", WEXITSTATUS(child.status()));
  }
}

}  // namespace

Facts gather_facts(const DoctorRequest& request) {
  const DoctorOptions& options = request.options;
  const CancelScope scope(options.poll);
  const bool is_file = !request.topology.empty();
  const std::string subject = is_file ? request.topology : request.path;
  if (subject.find('\0') != std::string::npos) {
    fail(ErrorKind::argument, "the path {} has a NUL in it", quote(subject));
  }
  ProbeProcess child({options.command, std::string(probe_command),
                      is_file ? "topology" : std::to_string(request.gpu), subject});
  Facts facts{.path = subject, .step = "start"};
  std::string text;
  for (auto last_output = Clock::now(); !facts.step.empty();) {
    check_cancelled();
    const bool had_ended = child.has_ended();
    if (child.read_into(text)) {
      last_output = Clock::now();
    } else if (had_ended || in_seconds(Clock::now() - last_output) > options.deadline) {
      record_exit(facts, child, options.deadline);
      break;
    }
    for (std::size_t end = 0; (end = text.find('\n')) != std::string::npos;
         text.erase(0, end + 1)) {
      facts = parse_line(std::string_view(text).substr(0, end));
    }
  }
  if (is_file && !facts.step.empty()) {
    fail(ErrorKind::format, "{}: is damaged: hwloc {} {} on it; export it again", subject,
         facts.ending, facts.ending_detail);
  }
  return facts;
}

}  // namespace headrace::tools::doctor
