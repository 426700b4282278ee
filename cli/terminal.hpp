// Output for people and for programs, and Ctrl-C.
#pragma once

#include <cstdint>
#include <exception>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "headrace/detail/sizes.hpp"

namespace headrace::cli {

using Json = nlohmann::ordered_json;

/// One line of ASCII on standard output.
void print_json(const Json& json);

/// Bold where standard output is a terminal and NO_COLOR is not set.
std::string bold(std::string_view text);

struct Interrupted : std::exception {};

/// From now on a first Ctrl-C or SIGTERM only makes check_interrupt throw.
void catch_interrupts();
void check_interrupt();
/// Ends the process by the signal that was caught, as a shell expects.
[[noreturn]] void die_of_interrupt();

/// A line on standard error, where that is a terminal. It is wiped when it goes.
class ProgressLine {
 public:
  explicit ProgressLine(std::string label) : label_(std::move(label)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  /// Also throws after Ctrl-C.
  void update(std::uint64_t done, std::uint64_t total);
  void update(double share, std::string_view amount = "");

 private:
  std::string label_;
  bool shown_ = false;
};

/// Gives the job a function that shows its progress, and that throws after Ctrl-C.
auto with_progress(std::string label, const auto& job) {
  catch_interrupts();
  ProgressLine line(std::move(label));
  return job([&](std::uint64_t done, std::uint64_t total) { line.update(done, total); });
}

}  // namespace headrace::cli
