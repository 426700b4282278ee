// Starting another program.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <string>
#include <vector>

namespace headrace::inline util {

/// Gives a child the descriptor `to`, as a copy of this process's `from`, or else for /dev/null.
struct Redirection {
  int to = -1;
  int from = -1;
};

/// Starts a program from the PATH, with this process's environment. The program blocks only the
/// signals in `mask`, whatever this thread blocks. Returns its id, or -1 with errno set.
pid_t spawn(std::vector<std::string> words, const std::vector<Redirection>& redirections,
            const sigset_t& mask = {});

}  // namespace headrace::inline util
