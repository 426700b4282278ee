// What the command `headrace doctor` is built on. It may change in any release.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "headrace/doctor.hpp"

namespace headrace::detail {

struct VerdictText {
  static std::string& of(Verdict& verdict) { return verdict.json_; }
};

struct Examination {
  DoctorOptions options;
  std::filesystem::path path;
  int gpu = 0;
  std::filesystem::path topology;  ///< Where set, this export of hwloc's is examined instead.
  std::filesystem::path from;      ///< Or this capture.
  std::filesystem::path capture;
  std::optional<double> consumer_rate;  ///< In bytes a second.
};

struct Diagnosis {
  Verdict verdict;
  std::string details;  ///< What follows the summary on a terminal.
};

Diagnosis examine(const Examination& examination);

/// The first argument of the command, where it is to be the doctor's other process.
inline constexpr std::string_view probe_command = "doctor-probe";
/// Takes the arguments after that one.
[[noreturn]] void run_probe(std::span<char*> arguments);

}  // namespace headrace::detail
