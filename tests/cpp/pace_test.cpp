// The depth that a modelled server gets.
#include "pace.hpp"

#include <gtest/gtest.h>

#include "arithmetic.hpp"

namespace headrace::test {
namespace {

struct Server {
  double latency = 0;
  double each = 0;  // the rate of a connection
  double all = 0;

  unsigned depth_after(int replies, Pace& pace, Clock::time_point now = {}) const {
    for (int i = 0; i < replies; ++i) {
      const unsigned running = pace.depth();
      const double seconds = std::max(latency + 4 * MiB / each, running * (4 * MiB / all));
      pace.note({.status = 206, .bytes = 4 * MiB, .seconds = seconds, .latency = latency}, running,
                now);
    }
    return pace.depth();
  }
};

TEST(Pace, StartsAsDeepAsTheLatencyNeeds) {
  for (const auto& [latency, depth] : {std::pair(0.0005, 8U), {0.02, 28U}, {1.0, 64U}}) {
    Pace pace(64);
    pace.note({.status = 206, .latency = latency}, 1, {});
    EXPECT_EQ(pace.depth(), depth);
  }
}

TEST(Pace, GrowsOnlyWhileConnectionsAreTheLimit) {
  Pace far(64);
  EXPECT_EQ((Server{0.05, 50e6, 10e9}.depth_after(56, far)), 64U);
  Pace near(64);
  EXPECT_EQ((Server{0.001, 2e9, 2e9}.depth_after(1000, near)), 16U);
  Pace single(1);
  EXPECT_EQ((Server{0.05, 50e6, 10e9}.depth_after(100, single)), 1U);
}

TEST(Pace, FallsWhenRequestsOnlyQueue) {
  Pace pace(64);
  Server{0.05, 50e6, 10e9}.depth_after(100, pace);
  EXPECT_LT((Server{0.05, 50e6, 0.2e9}.depth_after(1000, pace)), 24U);
}

TEST(Pace, HalvesOnceForTheRefusalsOfOneMomentAndRecovers) {
  const Server server{0.05, 50e6, 10e9};
  Pace pace(64);
  server.depth_after(100, pace);
  for (int i = 0; i < 10; ++i) pace.note({.status = 503}, 64, {});
  EXPECT_EQ(server.depth_after(32, pace), 33U);
  EXPECT_EQ(server.depth_after(33, pace, Clock::time_point(std::chrono::minutes(1))), 64U);
}

}  // namespace
}  // namespace headrace::test
