#include "format/byte_cursor.hpp"

#include <algorithm>

#include "format/shard_index.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::format {

void ByteCursor::refill(std::uint64_t size) {
  if (size > max_index_size - position_) {
    fail(ErrorKind::format, "{}: is damaged, or its header is longer than the limit of {} bytes",
         file_.name, max_index_size);
  }
  if (size > file_.size - position_)
    fail_truncated(file_.name, file_.size, position_ + size - file_.size, false);
  check_cancelled();
  const std::uint64_t wanted = std::max(size, std::clamp(4 * position_, 32 * KiB, MiB));
  window_ = file_.read(
      {position_, std::min({wanted, file_.size - position_, max_index_size - position_})});
  rest_ = window_;
}

}  // namespace headrace::format
