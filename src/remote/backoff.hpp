#pragma once

#include <optional>

#include "clock.hpp"
#include "message.hpp"

namespace headrace {

/// When one errand tries again, and when it gives up. Its deadline counts from the first failure
/// since it last made progress. The wait for a rate limit's window to end does not count.
class Backoff {
 public:
  explicit Backoff(double deadline) : deadline_(deadline) {}

  /// How long the next request may be silent.
  double stall_seconds(bool has_body, bool answers_late) const;
  /// The pause before the next try, or unset to give up. A server that has never answered is
  /// probably misnamed or down, and gets only a moment.
  std::optional<Clock::duration> after(const Request& sent, const Reply& reply,
                                       bool has_ever_answered);
  void note_progress();

  unsigned failures() const { return failures_; }
  double seconds() const { return failing_since_ ? in_seconds(Clock::now() - *failing_since_) : 0; }

 private:
  const double deadline_;
  unsigned failures_ = 0;
  unsigned stalls_ = 0;
  unsigned rate_limit_waits_ = 0;
  std::optional<Clock::time_point> failing_since_;
};

}  // namespace headrace
