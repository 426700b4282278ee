// How a front end ends a wait for a server. It may change in any release.
#pragma once

#include <functional>

namespace headrace::detail {

/// While it lasts, this thread calls `poll` whenever it has waited some time for a server. The poll
/// may be empty, and may throw to end the wait. The innermost scope counts.
class PollScope {
 public:
  explicit PollScope(std::function<void()> poll);
  PollScope(const PollScope&) = delete;
  PollScope& operator=(const PollScope&) = delete;
  ~PollScope();

  static void poll();

 private:
  const std::function<void()> poll_;
  const PollScope* const outer_;
};

}  // namespace headrace::detail
