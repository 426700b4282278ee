#include "fake_cufile.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "storage/cufile/abi.hpp"

using namespace headrace::storage::cufile;

namespace {

// FAKE_CUFILE_FAULT is such as "hang in load" or "crash in open".
void misbehave_in(const std::string& call) {
  const char* fault = std::getenv("FAKE_CUFILE_FAULT");
  while (fault != nullptr && fault == "hang in " + call) pause();
  if (fault != nullptr && fault == "crash in " + call) std::raise(SIGSEGV);
}

struct Fake : headrace::test::FakeCuFile {
  // For programs that cannot reach into it.
  Fake() {
    misbehave_in("load");
    if (const char* call = std::getenv("FAKE_CUFILE_POSIX_FROM"))
      first_posix_call = std::stoi(call);
    if (const char* code = std::getenv("FAKE_CUFILE_REGISTER")) register_code = std::stoi(code);
    if (const char* call = std::getenv("FAKE_CUFILE_FAIL_AT")) {
      first_failing_call = last_failing_call = std::stoi(call);
      failure = internal_error;
    }
  }
  std::mutex mutex;
  std::map<const void*, std::size_t> registered;
  GpuCounts counts{};
} fake;  // NOLINT(bugprone-throwing-static-initialization)

void note(bool writes, const void* base, std::size_t size, off_t offset, int call) {
  const std::lock_guard lock(fake.mutex);
  fake.last_base = base;
  if (!fake.registered.contains(base)) fake.unregistered_bytes += size;
  if (offset % 4096 != 0) ++fake.unaligned_calls;
  if (!fake.started || fake.level < 3) return;
  PathCounts& path = writes ? fake.counts.writes : fake.counts.reads;
  path.bytes += size;
  ++(call >= fake.first_posix_call ? path.posix : path.nvfs);
  if (fake.counts_both) ++path.posix;
}

ssize_t move(bool writes, void* handle, void* base, std::size_t size, off_t offset, off_t skip) {
  const int call = fake.calls++;
  if (call >= fake.first_failing_call && call <= fake.last_failing_call) {
    errno = fake.failure;
    return fake.failure > 5000 ? -fake.failure : -1;
  }
  std::byte* memory = static_cast<std::byte*>(base) + skip + fake.reveal;
  size = std::min(size, fake.max_bytes);
  const int fd = *static_cast<int*>(handle);
  if (writes && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY) return -invalid_open_flag;
  if (fake.before_move) fake.before_move(fd, call);
  const ssize_t count = writes ? pwrite(fd, memory, size, offset) : pread(fd, memory, size, offset);
  if (count > 0) note(writes, base, static_cast<std::size_t>(count), offset, call);
  return count;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

headrace::test::FakeCuFile* fake_cufile() { return &fake; }

Status cuFileDriverOpen() {
  misbehave_in("open");
  if (const char* code = std::getenv("FAKE_CUFILE_OPEN")) return {std::stoi(code)};
  ++fake.driver_opens;
  fake.logs_here = std::getenv("CUFILE_LOGFILE_PATH") == nullptr;
  if (fake.closes_stdin) close(0);
  return {};
}

Status cuFileGetVersion(int* version) {
  *version = fake.version;
  return {};
}

Status cuFileHandleRegister(void** handle, Description* file) {
  if (fake.register_code != 0) return {fake.register_code};
  const int flags = fcntl(file->handle.fd, F_GETFL);
  if ((flags & (O_APPEND | O_NONBLOCK)) != 0) return {invalid_open_flag};
  const std::string path = "/proc/self/fd/" + std::to_string(file->handle.fd);
  *handle = new int(open(path.c_str(), flags & O_ACCMODE));
  ++fake.handles;
  return {};
}

void cuFileHandleDeregister(void* handle) {
  close(*static_cast<int*>(handle));
  delete static_cast<int*>(handle);
  --fake.handles;
}

Status cuFileBufRegister(const void* base, std::size_t size, int /*flags*/) {
  const std::lock_guard lock(fake.mutex);
  if (!fake.registered.emplace(base, size).second) return {memory_already_registered};
  ++fake.buffers;
  ++fake.buffer_registrations;
  return {};
}

Status cuFileBufDeregister(const void* base) {
  const std::lock_guard lock(fake.mutex);
  if (fake.registered.erase(base) == 0) return {memory_not_registered};
  --fake.buffers;
  return {};
}

ssize_t cuFileRead(void* handle, void* base, std::size_t size, off_t offset, off_t skip) {
  return move(false, handle, base, size, offset, skip);
}

ssize_t cuFileWrite(void* handle, void* base, std::size_t size, off_t offset, off_t skip) {
  return move(true, handle, base, size, offset, skip);
}

Status cuFileSetStatsLevel(int level) {
  fake.level = level;
  return {};
}

Status cuFileGetStatsLevel(int* level) {
  *level = fake.level;
  return {};
}

Status cuFileSetParameterBool(int /*key*/, bool /*value*/) {
  return {fake.driver_opens > 0 ? driver_already_open : ok};
}

Status cuFileStatsStart() {
  if (fake.driver_opens == 0) return {driver_not_initialized};
  if (fake.level == 0 || fake.refuses_stats) return {internal_error};
  fake.started = true;
  return {};
}

Status cuFileStatsStop() {
  fake.started = false;
  ++fake.stops;
  return {};
}

Status cuFileGetStatsL3(Level3* stats) {
  const std::lock_guard lock(fake.mutex);
  const Gpus gpus{2, {{{}, fake.counts}}};
  // Version 1.19 grew by 112 bytes. A pretended 2.0 grows again.
  const std::size_t growth = (fake.version >= 1190 ? 112 : 0) + (fake.version >= 2000 ? 8 : 0);
  std::memcpy(reinterpret_cast<std::byte*>(stats) + sizeof(Level2) + growth, &gpus, sizeof gpus);
  return {};
}
}
#pragma GCC visibility pop
