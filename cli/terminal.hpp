// Terminal output, the progress line, and the handling of Ctrl-C.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include "util/json_output.hpp"
#include "util/text.hpp"

namespace headrace::cli {

/// Prints JSON as one line of ASCII on standard output.
void print_json(const Json& json);

/// `text` in bold, if standard output is a terminal and NO_COLOR is not set.
std::string bold(std::string_view text);

struct Interrupted : std::exception {};

/// After this call, the first Ctrl-C or SIGTERM only makes `check_interrupt` throw Interrupted.
void catch_interrupts();
void check_interrupt();
/// Ends the process by the signal that was caught, as a shell expects.
[[noreturn]] void die_of_interrupt();

/// A progress bar on standard error, if that is a terminal. The destructor erases it.
class ProgressLine {
 public:
  explicit ProgressLine(std::string label) : label_(std::move(label)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  /// Redraws the bar. Throws Interrupted after Ctrl-C.
  void update(std::uint64_t done, std::uint64_t total);
  void update(double share, std::string_view amount = "");

 private:
  std::string label_;
  bool is_drawn_ = false;
};

/// Calls `job` with a progress callback that draws a ProgressLine and throws after Ctrl-C.
auto with_progress(std::string label, const auto& job) {
  catch_interrupts();
  ProgressLine line(std::move(label));
  return job([&](std::uint64_t done, std::uint64_t total) { line.update(done, total); });
}

}  // namespace headrace::cli
