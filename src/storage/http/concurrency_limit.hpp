#pragma once

#include <optional>

#include "util/clock.hpp"

namespace headrace::storage::http {

/// The *depth*, which is the number of requests that may be in flight to one server. The depth is
/// the option `connections` unless the server throttles. Not thread-safe.
///
/// Fitting the depth to the server's latency and rate gains under a tenth, even on a fast server.
class ConcurrencyLimit {
 public:
  explicit ConcurrencyLimit(unsigned max_depth) : max_depth_(max_depth), depth_(max_depth) {}

  unsigned depth() const { return depth_; }
  bool has_answered() const { return has_answered_; }
  /// Records a reply's status, which is 0 if no reply came. Throttling halves the depth. The depth
  /// then grows after each round of `depth` successes: by one at first, and later by doubling.
  void note(long status, Clock::time_point now);

 private:
  const unsigned max_depth_;
  unsigned depth_;
  unsigned successes_ = 0;  // in the current round
  bool has_answered_ = false;
  std::optional<Clock::time_point> throttled_;
};

}  // namespace headrace::storage::http
