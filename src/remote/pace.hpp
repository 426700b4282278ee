#pragma once

#include <cstdint>

#include "clock.hpp"
#include "message.hpp"

namespace headrace {

/// How many requests to have in flight on one server. Not thread-safe.
///
/// It starts with as many as cover the server's latency at a fast link's rate. After each round of
/// replies it doubles that if a connection is still as fast as it ever was, since then the
/// connections are the limit; and lowers it if they have slowed a lot, since then more only queue.
class Pace {
 public:
  explicit Pace(unsigned most);

  unsigned depth() const { return depth_; }
  bool has_answered() const { return has_answered_; }
  /// `running` counts this request too.
  void note(const Reply& reply, unsigned running, Clock::time_point now);

 private:
  struct Round {
    unsigned replies = 0;
    std::uint64_t bytes = 0;
    double seconds = 0;
  };

  void back_off(Clock::time_point now);
  void end_round();

  const unsigned most_;
  unsigned floor_;
  unsigned depth_;
  bool has_answered_ = false;
  Round round_;
  double best_rate_ = 0;  // of one connection
  std::optional<Clock::time_point> throttled_;
};

}  // namespace headrace
