#include "storage/local/file_io.hpp"

#include "storage/local/io_queue.hpp"
#include "telemetry/counters.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::storage::local {

Error io_failure(const StoreTraits& file, Direction direction, std::uint64_t offset, int code) {
  if (code != 0 || direction == Direction::write) {
    return system_failure(file.name, fmt::format("{} at offset {}", verb(direction), offset),
                          code != 0 ? code : ENOSPC);
  }
  return {ErrorKind::storage,
          fmt::format("{}: was truncated while it was being read: it has no byte at offset {}",
                      file.name, offset)};
}

bool advance_access(Access& access, std::int64_t result, const StoreTraits& file,
                    bool allows_unaligned) {
  if (result == -EINTR) {
    telemetry::Counters::shared().count_retry("interrupted");
    return true;
  }
  if (result < 0)
    throw io_failure(file, access.direction, access.offset, static_cast<int>(-result));
  const auto count = static_cast<std::uint64_t>(result);
  if (count >= access.needed) return false;
  std::uint64_t step = align_down(count, file.alignment);
  if (step == 0 && allows_unaligned) step = count;
  if (step == 0) throw io_failure(file, access.direction, access.offset + count, 0);
  access.offset += step;
  access.bytes = access.bytes.subspan(step);
  access.needed -= step;
  telemetry::Counters::shared().count_retry("short_count");
  return true;
}

int pread_all(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::pread(file.get(), out.data(), out.size(), static_cast<off_t>(offset)));
    if (count <= 0) return count < 0 ? errno : EIO;
    offset += static_cast<std::uint64_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
  return 0;
}

int pwrite_all(const Descriptor& file, std::uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (count <= 0) return count < 0 ? errno : ENOSPC;
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return 0;
}

void perform_whole(int descriptor, Access access, const StoreTraits& file) {
  const auto attempt = [&] {
    return IoRequest{descriptor, access.direction, access.offset, access.bytes}.perform();
  };
  while (access.needed > 0 && advance_access(access, attempt(), file, true)) {
  }
}

}  // namespace headrace::storage::local
