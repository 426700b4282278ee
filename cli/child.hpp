#pragma once

#include <string>
#include <vector>

namespace headrace::cli {

struct Ending {
  int status = 0;  ///< As a shell gives it.
  int signal = 0;  ///< That ended it, or 0.
  double seconds = 0;
  double cpu_seconds = 0;
};

/// Runs a program, found on the PATH, with this process's environment and descriptors. Signals that
/// are sent to this process meanwhile go to it. Throws if it cannot start.
Ending run_child(std::vector<std::string> arguments);

}  // namespace headrace::cli
