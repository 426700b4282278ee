#include "util/spawn.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace headrace::inline util {

pid_t spawn(std::vector<std::string> words, const std::vector<Redirection>& redirections,
            const sigset_t& mask) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](auto& each) { return each.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [to, from] : redirections) {
    from < 0 ? posix_spawn_file_actions_addopen(&actions, to, "/dev/null", O_WRONLY, 0)
             : posix_spawn_file_actions_adddup2(&actions, from, to);
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int code =
      posix_spawnp(&child, words.at(0).c_str(), &actions, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  errno = code;
  return code == 0 ? child : -1;
}

}  // namespace headrace::inline util
