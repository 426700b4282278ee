// Preloaded, it shows a hook each call that changes a file or a folder, one call at a time and
// before it is made. The hook gives an errno to fail it with, or 0.
// For a program that sets no hook, KILL_AT_CALL=N kills the process before its Nth such call.
#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <mutex>

namespace {

using Hook = int (*)(const char* call, int fd);

std::atomic<Hook> hook = nullptr;
std::mutex one_at_a_time;
thread_local bool is_inside = false;

void count_down_to_kill() {
  static const char* const setting = std::getenv("KILL_AT_CALL");
  static std::atomic<long> calls = 0;
  if (setting != nullptr && ++calls == std::strtol(setting, nullptr, 10)) std::raise(SIGKILL);
}

template <class Result, class... Arguments>
Result watch(const char* call, int fd, Arguments... arguments) {
  auto* real = reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, call));
  count_down_to_kill();
  const Hook tell = hook;
  if (tell == nullptr || is_inside) return real(arguments...);
  const std::lock_guard lock(one_at_a_time);
  is_inside = true;
  const int code = tell(call, fd);
  is_inside = false;
  if (code == 0) return real(arguments...);
  errno = code;
  return -1;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

void watch_calls(Hook next) { hook = next; }

long pwrite(int fd, const void* bytes, std::size_t size, long offset) {
  return watch<long>("pwrite", fd, fd, bytes, size, offset);
}
int fallocate(int fd, int mode, long offset, long size) {
  return watch<int>("fallocate", fd, fd, mode, offset, size);
}
int fsync(int fd) { return watch<int>("fsync", fd, fd); }
int fdatasync(int fd) { return watch<int>("fdatasync", fd, fd); }
int mkdir(const char* path, unsigned mode) { return watch<int>("mkdir", -1, path, mode); }
int rmdir(const char* path) { return watch<int>("rmdir", -1, path); }
int unlink(const char* path) { return watch<int>("unlink", -1, path); }
int symlink(const char* to, const char* path) { return watch<int>("symlink", -1, to, path); }
int rename(const char* from, const char* to) noexcept { return watch<int>("rename", -1, from, to); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop
