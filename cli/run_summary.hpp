// The summary with which `headrace run` ends.
#pragma once

#include <filesystem>

#include "commands.hpp"

namespace headrace::cli {

struct ChildExit {
  int status = 0;  ///< The exit status, or 128 plus the signal, as in a shell.
  int signal = 0;  ///< The signal that ended the child, or 0.
  double seconds = 0;
  double cpu_seconds = 0;
};

/// Prints what the RunRecord in that file holds to standard error, and writes any `--report`.
void print_run_summary(const Arguments& arguments, const std::filesystem::path& record_file,
                       const ChildExit& child);

}  // namespace headrace::cli
