#include "temporary_folder.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <system_error>

namespace headrace::cli {
namespace {

// Runs in the cleaner process. Reading the pipe returns 0 when the parent has closed it or died.
[[noreturn]] void clean_up_after(int pipe, const std::filesystem::path& folder) {
  setsid();
  dup2(pipe, STDIN_FILENO);
  closefrom(STDIN_FILENO + 1);
  char nothing = 0;
  std::error_code ignored;
  if (TEMP_FAILURE_RETRY(read(STDIN_FILENO, &nothing, 1)) == 0) remove_all(folder, ignored);
  std::_Exit(0);
}

const char* tmpdir_or(const char* fallback) {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : fallback;
}

}  // namespace

TemporaryFolder::TemporaryFolder(const char* fallback)
    : TemporaryFolder(tmpdir_or(fallback), "headrace-", " (set TMPDIR)") {}

TemporaryFolder::TemporaryFolder(const std::filesystem::path& parent, const std::string& prefix,
                                 const char* advice) {
  std::string name = std::filesystem::absolute(parent) / (prefix + "XXXXXX");
  if (::mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot make a folder in " + parent.string() + advice);
  }
  path_ = std::filesystem::canonical(name);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

ScratchFolder::ScratchFolder(const std::filesystem::path& parent)
    : folder_(parent, ".headrace-bench-", "") {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  cleaner_ = fork();
  if (cleaner_ == 0) clean_up_after(ends[0], path());
  close(ends[0]);
  cleaner_pipe_ = ends[1];
}

ScratchFolder::~ScratchFolder() {
  if (cleaner_pipe_ >= 0) close(cleaner_pipe_);
  if (cleaner_ > 0) waitpid(cleaner_, nullptr, 0);
}

}  // namespace headrace::cli
