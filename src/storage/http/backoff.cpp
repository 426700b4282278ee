#include "storage/http/backoff.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "storage/http/failures.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

constexpr double first_pause = 0.05;
constexpr double longest_pause = 4;
constexpr unsigned tries_at_first_contact = 3;
// The hub's windows last five minutes. Many nodes behind one address may use up several in a row.
constexpr unsigned longest_rate_limit_wait = 600;
constexpr unsigned max_rate_limit_waits = 5;

// Jitter keeps requests that failed together, on any number of nodes, from retrying together.
double jittered(double pause) {
  std::random_device random;
  return std::uniform_real_distribution(pause / 2, pause)(random);
}

}  // namespace

// A slow link can look like a stall, so the try after a stall gets more time.
double Backoff::stall_seconds(bool has_body, bool answers_late) const {
  constexpr double longest_answer = 10;  // as a multiple of the deadline
  if (answers_late) return longest_answer * deadline_;
  // Megabytes of a body wait in buffers, and their slow progress cannot be seen from here.
  if (has_body) return stalls_ == 0 ? deadline_ / 2 : 2 * deadline_;
  return stalls_ == 0 ? deadline_ / 6
                      : std::clamp(deadline_ - seconds(), deadline_ / 6, deadline_ / 2);
}

std::optional<Clock::duration> Backoff::after(const Request& sent, const Reply& reply,
                                              bool has_ever_answered) {
  if (const auto reset = rate_limit_reset(reply)) {
    ++failures_;
    if (*reset > longest_rate_limit_wait || ++rate_limit_waits_ > max_rate_limit_waits)
      return std::nullopt;
    failing_since_.reset();
    // The server rounds the time of the reset down.
    return from_seconds(*reset + 0.5 + jittered(1));
  }
  const bool is_stall = reply.fault == Fault::stalled;
  if (!failing_since_)
    failing_since_ = Clock::now() - from_seconds(is_stall ? sent.stall_seconds : 0);
  stalls_ += is_stall ? 1 : 0;
  const double pause = jittered(std::min(longest_pause, first_pause * std::exp2(failures_++)));
  const double left = deadline_ - seconds();
  const bool is_absent = reply.fault == Fault::unreachable && !has_ever_answered;
  if (left <= 0 || (is_absent && failures_ >= tries_at_first_contact)) return std::nullopt;
  const double asked = parse_number<unsigned>(reply.header("retry-after")).value_or(0);
  return from_seconds(std::min(left, std::max(pause, asked)));
}

void Backoff::note_progress() {
  failures_ = rate_limit_waits_ = 0;
  failing_since_.reset();
}

}  // namespace headrace::storage::http
