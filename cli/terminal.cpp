#include "terminal.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "headrace/report.hpp"

namespace headrace::cli {
namespace {

volatile std::sig_atomic_t caught_signal = 0;

}  // namespace

void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

std::string bold(std::string_view text) {
  const char* no_color = std::getenv("NO_COLOR");
  const bool plain = isatty(STDOUT_FILENO) == 0 || (no_color != nullptr && *no_color != '\0');
  return plain ? std::string(text) : fmt::format("\033[1m{}\033[0m", text);
}

void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

void check_interrupt() {
  if (caught_signal != 0) throw Interrupted();
}

void die_of_interrupt() {
  std::raise(caught_signal);
  std::_Exit(128 + caught_signal);
}

ProgressLine::~ProgressLine() {
  if (shown_) std::fprintf(stderr, "\r%79s\r", "");
}

void ProgressLine::update(std::uint64_t done, std::uint64_t total) {
  check_interrupt();
  if (total == 0 || isatty(STDERR_FILENO) == 0) return;
  constexpr std::uint64_t width = 30;
  shown_ = true;
  fmt::print(stderr, "\r{} [{:<{}}] {:3}%  {} of {}  ", label_,
             std::string(done * width / total, '#'), width, done * 100 / total, format_bytes(done),
             format_bytes(total));
}

}  // namespace headrace::cli
