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

void print_json(const Json& json) { fmt::print("{}\n", ascii_text(json)); }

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
  if (is_drawn_) std::fprintf(stderr, "\r%79s\r", "");
}

void ProgressLine::update(std::uint64_t done, std::uint64_t total) {
  if (total == 0) return check_interrupt();
  update(static_cast<double>(done) / static_cast<double>(total),
         format_bytes(done) + " of " + format_bytes(total));
}

void ProgressLine::update(double share, std::string_view amount) {
  check_interrupt();
  if (isatty(STDERR_FILENO) == 0) return;
  constexpr std::size_t width = 30;
  const auto percent = static_cast<std::size_t>(100 * std::min(share, 1.0));
  is_drawn_ = true;
  fmt::print(stderr, "\r{} [{:<{}}] {:3}%  {}  ", label_, std::string(percent * width / 100, '#'),
             width, percent, amount);
}

}  // namespace headrace::cli
