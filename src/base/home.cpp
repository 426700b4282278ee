#include "home.hpp"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "fail.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// An empty `user` means the user of this process. The result is empty if there is no such user.
std::string home_of(const std::string& user) {
  const char* variable = std::getenv("HOME");
  if (user.empty() && variable != nullptr && *variable != '\0') return variable;
  passwd entry{};
  passwd* found = nullptr;
  std::string buffer(1U << 16U, '\0');
  user.empty() ? ::getpwuid_r(::getuid(), &entry, buffer.data(), buffer.size(), &found)
               : ::getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? entry.pw_dir : "";
}

}  // namespace

fs::path expand_home(const fs::path& path) {
  const std::string& text = path.native();
  if (!text.starts_with('~')) return path;
  const std::string user = text.substr(1, text.find('/') - 1);
  const std::string home = home_of(user);
  if (home.empty()) return path;
  fs::path expanded = home + text.substr(1 + user.size());
  // A program that did not expand the path has made a folder named "~". Ignoring a run that lies
  // in that folder would start its training afresh.
  if (std::error_code ignored; fs::exists(path, ignored) && !fs::exists(expanded, ignored)) {
    fail(ErrorKind::argument,
         "{0}: means {1}, which does not exist, but ./{0} does; move it, or give that path", text,
         expanded.string());
  }
  return expanded;
}

}  // namespace headrace
