#include "pace.hpp"

#include <algorithm>

#include "arithmetic.hpp"

namespace headrace {
namespace {

constexpr unsigned least_depth = 8;
// Of 4 MiB each, which is 4 GB/s.
constexpr double requests_a_second = 1000;
// The refusals of one moment count once.
constexpr std::chrono::milliseconds one_moment{250};
constexpr std::chrono::seconds caution{10};

}  // namespace

Pace::Pace(unsigned most) : most_(most), floor_(std::min(most, least_depth)), depth_(floor_) {}

void Pace::note(const Reply& reply, unsigned running, Clock::time_point now) {
  has_answered_ |= reply.status != 0;
  if (reply.status == 429 || reply.status == 503) return back_off(now);
  if (reply.fault != Fault::none || !reply.is_success()) return;
  const bool is_wary = throttled_ && now - *throttled_ < caution;
  // Under load, the latency would be of our own making.
  if (running == 1 && reply.latency > 0 && !is_wary) {
    const double wanted = least_depth + reply.latency * requests_a_second;
    floor_ = static_cast<unsigned>(std::min<double>(most_, wanted));
    depth_ = std::max(depth_, floor_);
  }
  if (2 * running <= depth_) return;
  round_.bytes += reply.bytes;
  round_.seconds += reply.seconds;
  if (++round_.replies < depth_) return;
  const unsigned before = depth_;
  end_round();
  if (is_wary) depth_ = std::min(depth_, before + 1);
}

void Pace::back_off(Clock::time_point now) {
  if (throttled_ && now - *throttled_ < one_moment) return;
  throttled_ = now;
  depth_ = std::max(1U, depth_ / 2);
  floor_ = std::min(floor_, depth_);
  round_ = {};
}

void Pace::end_round() {
  const double rate = static_cast<double>(round_.bytes) / std::max(round_.seconds, 1e-6);
  round_ = {};
  best_rate_ = std::max(best_rate_, rate);
  if (rate >= 0.75 * best_rate_) {
    depth_ = std::min(most_, 2 * depth_);
  } else if (rate < 0.3 * best_rate_) {
    depth_ = std::max(floor_, depth_ - depth_ / 4);
  }
}

}  // namespace headrace
