#pragma once

#include <optional>

#include "storage/http/message.hpp"
#include "util/clock.hpp"

namespace headrace::storage::http {

/// Decides when one logical request is retried, and when it gives up. The deadline, in seconds,
/// counts from the first failure since the last progress. Waiting for a rate limit does not count.
class Backoff {
 public:
  explicit Backoff(double deadline) : deadline_(deadline) {}

  /// Request::stall_seconds for the next try.
  double stall_seconds(bool has_body, bool answers_late) const;
  /// The pause before the next try, or unset to give up. A server that has never answered is
  /// probably misnamed or down, and gets only a few quick tries.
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

}  // namespace headrace::storage::http
