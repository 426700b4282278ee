// The internal interface of the doctor, which the command `headrace doctor` uses.
//
// The doctor works in two steps. Probes (probes.hpp) collect Facts about the node in a child
// process. Rules (rules.hpp) turn those facts into a Verdict. A capture is the facts saved as JSON.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "headrace/doctor.hpp"

namespace headrace::detail {

/// Gives the rules access to the private JSON text of a Verdict.
struct VerdictAccess {
  static std::string& of(Verdict& verdict) { return verdict.json_; }
};

}  // namespace headrace::detail

namespace headrace::tools::doctor {

struct DoctorRequest {
  DoctorOptions options;
  std::filesystem::path path;
  int gpu = 0;
  std::filesystem::path topology;  ///< If set, an hwloc XML export to analyse instead of this node.
  std::filesystem::path from;      ///< If set, a capture to analyse instead of this node.
  std::filesystem::path capture;   ///< If set, the file to save the facts in.
  std::optional<double> consumer_rate;  ///< Bytes per second that the user's job consumes.
};

struct DoctorResult {
  Verdict verdict;
  std::string details;  ///< The text that the command prints after the summary.
};

/// Collects or loads the facts, and evaluates them.
DoctorResult diagnose_node(const DoctorRequest& request);

/// The hidden subcommand that makes the `headrace` program act as the probe process.
inline constexpr std::string_view probe_command = "doctor-probe";
/// The main function of the probe process. `arguments` are those after `probe_command`.
[[noreturn]] void run_probe(std::span<char*> arguments);

}  // namespace headrace::tools::doctor
