// The number of requests in flight that ConcurrencyLimit gives to a simulated server.
#include "storage/http/concurrency_limit.hpp"

#include <gtest/gtest.h>

#include "util/arithmetic.hpp"

namespace headrace::test {
namespace {

struct SimulatedServer {
  double latency = 0;
  double each = 0;  // the rate of a connection
  double all = 0;

  unsigned depth_after(int replies, storage::http::ConcurrencyLimit& limit,
                       Clock::time_point now = {}) const {
    for (int i = 0; i < replies; ++i) {
      const unsigned running = limit.depth();
      const double seconds = std::max(latency + 4 * MiB / each, running * (4 * MiB / all));
      limit.note({.status = 206, .bytes = 4 * MiB, .seconds = seconds, .latency = latency}, running,
                 now);
    }
    return limit.depth();
  }
};

TEST(ConcurrencyLimit, StartsAsDeepAsTheLatencyNeeds) {
  for (const auto& [latency, depth] : {std::pair(0.0005, 8U), {0.02, 28U}, {1.0, 64U}}) {
    storage::http::ConcurrencyLimit limit(64);
    limit.note({.status = 206, .latency = latency}, 1, {});
    EXPECT_EQ(limit.depth(), depth);
  }
}

TEST(ConcurrencyLimit, GrowsOnlyWhileConnectionsAreTheLimit) {
  storage::http::ConcurrencyLimit far(64);
  EXPECT_EQ((SimulatedServer{0.05, 50e6, 10e9}.depth_after(56, far)), 64U);
  storage::http::ConcurrencyLimit near(64);
  EXPECT_EQ((SimulatedServer{0.001, 2e9, 2e9}.depth_after(1000, near)), 16U);
  storage::http::ConcurrencyLimit single(1);
  EXPECT_EQ((SimulatedServer{0.05, 50e6, 10e9}.depth_after(100, single)), 1U);
}

TEST(ConcurrencyLimit, FallsWhenRequestsOnlyQueue) {
  storage::http::ConcurrencyLimit limit(64);
  SimulatedServer{0.05, 50e6, 10e9}.depth_after(100, limit);
  EXPECT_LT((SimulatedServer{0.05, 50e6, 0.2e9}.depth_after(1000, limit)), 24U);
}

TEST(ConcurrencyLimit, HalvesOnceForABurstOfThrottlingAndRecovers) {
  const SimulatedServer server{0.05, 50e6, 10e9};
  storage::http::ConcurrencyLimit limit(64);
  server.depth_after(100, limit);
  for (int i = 0; i < 10; ++i) limit.note({.status = 503}, 64, {});
  EXPECT_EQ(server.depth_after(32, limit), 33U);
  EXPECT_EQ(server.depth_after(33, limit, Clock::time_point(std::chrono::minutes(1))), 64U);
}

}  // namespace
}  // namespace headrace::test
