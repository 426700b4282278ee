#include "scratch_folder.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace headrace::cli {
namespace {

// The pipe ends when the parent does.
[[noreturn]] void clean_up_after(int pipe, const std::filesystem::path& folder) {
  setsid();
  dup2(pipe, STDIN_FILENO);
  closefrom(STDIN_FILENO + 1);
  char nothing = 0;
  std::error_code ignored;
  if (TEMP_FAILURE_RETRY(read(STDIN_FILENO, &nothing, 1)) == 0) remove_all(folder, ignored);
  std::_Exit(0);
}

}  // namespace

ScratchFolder::ScratchFolder(const std::filesystem::path& parent)
    : folder_(parent, ".headrace-bench-", "") {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  janitor_ = fork();
  if (janitor_ == 0) clean_up_after(ends[0], path());
  close(ends[0]);
  lifeline_ = ends[1];
}

ScratchFolder::~ScratchFolder() {
  if (lifeline_ >= 0) close(lifeline_);
  if (janitor_ > 0) waitpid(janitor_, nullptr, 0);
}

}  // namespace headrace::cli
