#pragma once

#include <cstdint>

#include "storage/http/message.hpp"
#include "util/clock.hpp"

namespace headrace::storage::http {

/// Adapts the *depth*, which is the number of requests in flight to one server. Not thread-safe.
///
/// The depth starts high enough to cover the server's latency at a fast network's rate. After each
/// round of replies it doubles if a connection is still about as fast as it ever was, since the
/// number of connections is then the limit. It falls if they have slowed a lot, since further
/// requests then only queue. It halves when the server throttles.
class ConcurrencyLimit {
 public:
  explicit ConcurrencyLimit(unsigned max_depth);

  unsigned depth() const { return depth_; }
  bool has_answered() const { return has_answered_; }
  /// Records a reply. `running` is the number of requests in flight, including this one.
  void note(const Reply& reply, unsigned running, Clock::time_point now);

 private:
  struct Round {
    unsigned replies = 0;
    std::uint64_t bytes = 0;
    double seconds = 0;
  };

  void back_off(Clock::time_point now);
  void end_round();

  const unsigned max_depth_;
  unsigned min_depth_;
  unsigned depth_;
  bool has_answered_ = false;
  Round round_;
  double best_rate_ = 0;  // of one connection
  std::optional<Clock::time_point> throttled_;
};

}  // namespace headrace::storage::http
