#include "file_handle.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "calls.hpp"
#include "device/gpu.hpp"
#include "process.hpp"
#include "util/error.hpp"
#include "util/reason.hpp"

namespace headrace::dropin {
namespace {

int checked_flags(int fd) {
  const int flags = fcntl(fd, F_GETFL);
  expect(flags >= 0);
  expect((flags & (O_APPEND | O_PATH)) == 0, invalid_open_flag);
  return flags;
}

std::uint64_t drive_of(int fd) {
  struct stat status{};
  expect(fstat(fd, &status) == 0 && S_ISREG(status.st_mode), invalid_file_type);
  return status.st_dev;
}

OpenMode mode_of(int flags) {
  return (flags & O_ACCMODE) == O_RDONLY ? OpenMode::read : OpenMode::update;
}

}  // namespace

FileHandle::FileHandle(int fd)
    : fd_(fd), flags_(checked_flags(fd)), drive_(drive_of(fd)), file_(fd, mode_of(flags_)) {
  try {
    if ((flags_ & O_DIRECT) != 0) file_->read({}, 0, {.require = Route::staged}).result();
  } catch (const Error&) {
    can_bypass_cache_ = false;
  }
  register_with_nvidia();
  expect(nvidia_handle_ != nullptr || process().parameters.allows_compat(), io_not_supported);
}

FileHandle::~FileHandle() {
  if (nvidia_handle_ != nullptr) process().nvidia()->cuFileHandleDeregister(nvidia_handle_);
}

void FileHandle::register_with_nvidia() {
  Session& session = process().session;
  auto refusal = session.refusal(drive_, Direction::read);
  try {
    std::error_code ignored;
    if (!refusal) {
      nvidia_handle_ =
          session.register_file(fd_, drive_, std::filesystem::read_symlink(path_of(fd_), ignored));
    }
  } catch (const RouteUnavailable& failure) {
    refusal = share(failure.reason());
  }
  if (refusal) process().recorder.not_direct(*refusal);
}

void* FileHandle::nvidia_handle_for(Direction direction, DeviceId device) const {
  const bool allows_compat = process().parameters.allows_compat();
  expect(allows_compat || nvidia_handle_ != nullptr, io_not_supported);
  if (!allows_compat || nvidia_handle_ == nullptr) return nvidia_handle_;
  Session& session = process().session;
  const bool is_pointless = device.is_host() && !session.is_forced();
  return is_pointless || session.refusal(drive_, direction) ? nullptr : nvidia_handle_;
}

ssize_t FileHandle::transfer(const Call& call) const {
  expect(call.offset >= 0);
  const DeviceId device = call.memory.device;
  if (nvidia_handle_for(call.direction, device) == nullptr) return transfer_by_engine(call, device);
  const ssize_t result = transfer_by_nvidia(call);
  if (result >= 0) return result;
  if (!is_code(result) || !process().parameters.allows_compat()) {
    throw Failure(static_cast<int>(-result));
  }
  // Retry through the engine. If that throws too, the call was at fault, so the mount is not
  // marked.
  const ssize_t count = transfer_by_engine(call, device);
  const Reason reason{"cufile_failed", fmt::format("A call failed in cuFile (error {}).", -result),
                      ""};
  process().recorder.not_direct(reason);
  process().session.disable_mount(drive_, call.direction, reason);
  return count;
}

ssize_t FileHandle::transfer_by_nvidia(const Call& call) const {
  Session& session = process().session;
  const Region& memory = call.memory;
  Library::Moved moved;
  device::with_device(memory.device, [&] {
    process().buffers.share(call.base);
    moved = session.library().move(call.direction, nvidia_handle_, call.base, memory.size,
                                   call.offset, memory.data - static_cast<std::byte*>(call.base));
  });
  if (moved.result < 0) return moved.result;
  const auto count = static_cast<std::uint64_t>(moved.result);
  process().recorder.add(
      call.direction, memory.device,
      {.bytes = count, .storage_bytes = count, .routes = {{moved.route, count}}});
  if (count == 0 || moved.route == Route::direct) return moved.result;
  // cuFile sends small or unaligned calls through the host on any mount.
  const std::uint64_t bits = reinterpret_cast<std::uintptr_t>(memory.data) |
                             static_cast<std::uint64_t>(call.offset) | count;
  const Reason reason = no_proof(moved.route, "a file");
  if (moved.route == Route::compat && count >= MiB && bits % (4 * KiB) == 0) {
    session.disable_mount(drive_, call.direction, reason);
  }
  process().recorder.not_direct(reason);
  return moved.result;
}

// The route that honours the program's O_DIRECT flag. Unset lets the engine choose.
std::optional<Route> FileHandle::route_for(const Call& call) const {
  const bool bypasses = (flags_ & O_DIRECT) != 0 && can_bypass_cache_;
  if (call.direction == Direction::write) return bypasses ? Route::staged : Route::cached;
  // Small buffered reads depend on the kernel's read-ahead for their speed.
  if (!bypasses && call.memory.size < MiB) return Route::cached;
  return std::nullopt;
}

ssize_t FileHandle::transfer_by_engine(const Call& call, DeviceId device) const {
  const bool reads = call.direction == Direction::read;
  if ((flags_ & O_ACCMODE) == (reads ? O_WRONLY : O_RDONLY)) throw Failure(EBADF);
  const TransferOptions options{std::nullopt, route_for(call), true};
  const auto offset = static_cast<std::uint64_t>(call.offset);
  const Report report = reads ? file_->read(call.memory, offset, options).result()
                              : file_->write(call.memory, offset, options).result();
  if (!reads && (flags_ & O_DSYNC) != 0) file_->sync();
  process().recorder.add(call.direction, device, report);
  process().statistics.count(call.direction, device, report);
  return static_cast<ssize_t>(report.bytes);
}

}  // namespace headrace::dropin
