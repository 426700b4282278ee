#include "storage/http/concurrency_limit.hpp"

#include <algorithm>

namespace headrace::storage::http {

void ConcurrencyLimit::note(long status, Clock::time_point now) {
  // Throttling replies within this time count as one.
  constexpr std::chrono::milliseconds burst{250};
  // After throttling, the depth grows by only one in a round for this long.
  constexpr std::chrono::seconds cooldown{10};
  has_answered_ |= status != 0;
  if (status == 429 || status == 503) {
    if (throttled_ && now - *throttled_ < burst) return;
    throttled_ = now;
    depth_ = std::max(1U, depth_ / 2);
    successes_ = 0;
    return;
  }
  if (!throttled_ || status / 100 != 2) return;
  ++successes_;
  if (successes_ < depth_) return;
  successes_ = 0;
  depth_ = std::min(max_depth_, now - *throttled_ < cooldown ? depth_ + 1 : 2 * depth_);
}

}  // namespace headrace::storage::http
