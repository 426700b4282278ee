#include "format/torch/unpickler.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <mutex>

#include "format/sniff.hpp"
#include "node/json_text.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/fork.hpp"
#include "util/handles.hpp"
#include "util/spawn.hpp"

namespace headrace::format::torch {

const char* unpickler_script();  // in script.cpp.in

namespace {

std::string python_program() {
  const char* named = std::getenv("HEADRACE_PYTHON");
  return named != nullptr && *named != '\0' ? named : "python3";
}

Error python_failure(std::string_view cause) {
  return {ErrorKind::format,
          fmt::format("reading its pickle needs a Python with PyTorch, but {} {}; set "
                      "HEADRACE_PYTHON to such an interpreter",
                      python_program(), cause),
          ErrorCause::unsupported};
}

// A child process that runs the script. Its standard input is a socket, on which each request and
// each answer follows its length.
class PythonProcess {
 public:
  PythonProcess() {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      throw system_failure("a socket", "open", errno);
    socket_ = Descriptor(ends[0]);
    socket_.keep_from_children();
    const Descriptor other_end(ends[1]);
    // With -c, Python imports from the working directory, which may be a downloaded model's folder.
    const std::string script =
        std::string("import sys; sys.path[:] = filter(None, sys.path)\n") + unpickler_script();
    child_ = spawn({python_program(), "-c", script},
                   {{STDIN_FILENO, other_end.get()}, {STDOUT_FILENO}, {STDERR_FILENO}});
    if (child_ < 0) throw python_failure(fmt::format("cannot be started ({})", errno_text(errno)));
  }
  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;

  ~PythonProcess() {
    if (parent_ != process_id() || ::waitpid(child_, nullptr, WNOHANG) != 0) return;
    ::kill(child_, SIGKILL);
    TEMP_FAILURE_RETRY(::waitpid(child_, nullptr, 0));
  }

  std::string ask(std::string_view request) {
    const std::uint64_t size = request.size();
    send({reinterpret_cast<const char*>(&size), sizeof size});
    send(request);
    return receive(integer_at<std::uint64_t>(receive(sizeof size), 0));
  }

 private:
  // Waits until the socket is ready, and returns the bytes that `move` then sends or receives.
  std::size_t when_ready(short event, auto move) const {
    pollfd ready{socket_.get(), event};
    while (::poll(&ready, 1, static_cast<int>(cancel_check_interval.count())) <= 0)
      check_cancelled();
    if (const ssize_t count = move(); count > 0) return static_cast<std::size_t>(count);
    check_cancelled();  // Ctrl-C ends the child too
    throw python_failure("ended without an answer");
  }

  void send(std::string_view bytes) const {
    while (!bytes.empty()) {
      bytes.remove_prefix(when_ready(POLLOUT, [&] {
        return ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      }));
    }
  }

  std::string receive(std::uint64_t size) const {
    std::string bytes;
    while (bytes.size() < size) {
      std::string block(std::min(size - bytes.size(), 64 * KiB), '\0');
      bytes.append(block, 0, when_ready(POLLIN, [&] {
                     return ::recv(socket_.get(), block.data(), block.size(), 0);
                   }));
    }
    return bytes;
  }

  const pid_t parent_ = process_id();
  pid_t child_ = 0;
  Descriptor socket_;
};

struct PythonSession {
  std::mutex mutex;
  std::optional<PythonProcess> process;
};

std::shared_ptr<PythonSession> shared_session() {
  struct Registry {
    std::mutex mutex;
    std::weak_ptr<PythonSession> session;
  };
  auto& registry = one_per_process<Registry>();
  const std::lock_guard lock(registry.mutex);
  auto session = registry.session.lock();
  if (!session) registry.session = session = std::make_shared<PythonSession>();
  return session;
}

std::string ask_child_process(std::string_view request) {
  const auto session = shared_session();
  const std::lock_guard lock(session->mutex);
  try {
    if (!session->process) session->process.emplace();
    return session->process->ask(request);
  } catch (...) {
    session->process.reset();  // it may still owe an answer
    throw;
  }
}

Unpickler current_unpickler = ask_child_process;

}  // namespace

void set_unpickler(Unpickler unpickler) { current_unpickler = unpickler; }

std::shared_ptr<void> keep_unpickler() { return shared_session(); }

nlohmann::json unpickle(PickleKind kind, std::string_view pickle, std::string_view file) {
  std::string text;
  try {
    text = current_unpickler(std::string(1, static_cast<char>(kind)).append(pickle));
  } catch (const Error& error) {
    throw with_message(error, fmt::format("{}: {}", file, error.what()));
  }
  nlohmann::json answer = node::parse_json_object(text, file, ErrorKind::format);
  if (const auto error = answer.find("error"); error != answer.end())
    fail(ErrorKind::format, "{}: {}", file, error->get<std::string>());
  return answer;
}

std::uint64_t count_from(const nlohmann::json& json) {
  return json.get_ref<const nlohmann::json::number_unsigned_t&>();
}

Shape shape_from(const nlohmann::json& json) {
  Shape shape;
  for (const nlohmann::json& size : json) shape.push_back(count_from(size));
  return shape;
}

}  // namespace headrace::format::torch
