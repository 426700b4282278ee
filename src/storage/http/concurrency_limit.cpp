#include "storage/http/concurrency_limit.hpp"

#include <algorithm>

#include "util/arithmetic.hpp"

namespace headrace::storage::http {
namespace {

constexpr unsigned initial_depth = 8;
// With requests of 4 MiB, this is 4 GB/s.
constexpr double requests_per_second = 1000;
// Throttling replies within this time count as one.
constexpr std::chrono::milliseconds throttle_window{250};
// After throttling, the depth grows by only one in a round for this long.
constexpr std::chrono::seconds cooldown{10};

}  // namespace

ConcurrencyLimit::ConcurrencyLimit(unsigned max_depth)
    : max_depth_(max_depth), min_depth_(std::min(max_depth, initial_depth)), depth_(min_depth_) {}

void ConcurrencyLimit::note(const Reply& reply, unsigned running, Clock::time_point now) {
  has_answered_ |= reply.status != 0;
  if (reply.status == 429 || reply.status == 503) return back_off(now);
  if (reply.fault != Fault::none || !reply.is_success()) return;
  const bool was_throttled = throttled_ && now - *throttled_ < cooldown;
  // Only a lone request measures the latency, since under load it includes our own queueing.
  if (running == 1 && reply.latency > 0 && !was_throttled) {
    const double wanted = initial_depth + reply.latency * requests_per_second;
    min_depth_ = static_cast<unsigned>(std::min<double>(max_depth_, wanted));
    depth_ = std::max(depth_, min_depth_);
  }
  if (2 * running <= depth_) return;
  round_.bytes += reply.bytes;
  round_.seconds += reply.seconds;
  if (++round_.replies < depth_) return;
  const unsigned before = depth_;
  end_round();
  if (was_throttled) depth_ = std::min(depth_, before + 1);
}

void ConcurrencyLimit::back_off(Clock::time_point now) {
  if (throttled_ && now - *throttled_ < throttle_window) return;
  throttled_ = now;
  depth_ = std::max(1U, depth_ / 2);
  min_depth_ = std::min(min_depth_, depth_);
  round_ = {};
}

void ConcurrencyLimit::end_round() {
  const double rate = static_cast<double>(round_.bytes) / std::max(round_.seconds, 1e-6);
  round_ = {};
  best_rate_ = std::max(best_rate_, rate);
  if (rate >= 0.75 * best_rate_) {
    depth_ = std::min(max_depth_, 2 * depth_);
  } else if (rate < 0.3 * best_rate_) {
    depth_ = std::max(min_depth_, depth_ - depth_ / 4);
  }
}

}  // namespace headrace::storage::http
