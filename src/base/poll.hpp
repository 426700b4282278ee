#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

namespace headrace {

/// Called now and then during long work. It may be empty, and may throw to end the work.
using Poll = std::function<void()>;

/// How often a thread that waits calls its poll.
inline constexpr std::chrono::milliseconds poll_interval{50};

/// For a loop over many small things.
inline void poll_sometimes(const Poll& poll, std::size_t step) {
  constexpr std::size_t steps = 32768;
  if (poll && step % steps == steps - 1) poll();
}

}  // namespace headrace
