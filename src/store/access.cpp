#include "access.hpp"

#include "arithmetic.hpp"
#include "counters.hpp"
#include "fail.hpp"

namespace headrace {

Error io_failure(const StoreTraits& file, Direction direction, std::uint64_t offset, int code) {
  if (code != 0 || direction == Direction::write) {
    return system_failure(file.name, fmt::format("{} at offset {}", verb(direction), offset),
                          code != 0 ? code : ENOSPC);
  }
  return {ErrorKind::storage,
          fmt::format("{}: was truncated while it was being read: it has no byte at offset {}",
                      file.name, offset)};
}

bool take_result(Access& access, std::int64_t result, const StoreTraits& file, bool any_offset) {
  if (result == -EINTR) {
    Counters::shared().count_retry("interrupted");
    return true;
  }
  if (result < 0)
    throw io_failure(file, access.direction, access.offset, static_cast<int>(-result));
  const auto count = static_cast<std::uint64_t>(result);
  if (count >= access.needed) return false;
  std::uint64_t step = align_down(count, file.alignment);
  if (step == 0 && any_offset) step = count;
  if (step == 0) throw io_failure(file, access.direction, access.offset + count, 0);
  access = {access.direction, access.offset + step, access.bytes.subspan(step),
            access.needed - step};
  Counters::shared().count_retry("short_count");
  return true;
}

}  // namespace headrace
