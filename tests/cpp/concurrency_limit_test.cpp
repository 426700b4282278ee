// The number of requests in flight to a server that throttles.
#include "storage/http/concurrency_limit.hpp"

#include <gtest/gtest.h>

namespace headrace::test {
namespace {

unsigned depth_after(storage::http::ConcurrencyLimit& limit, int replies, long status,
                     std::chrono::seconds time = {}) {
  for (int i = 0; i < replies; ++i) limit.note(status, Clock::time_point(time));
  return limit.depth();
}

TEST(ConcurrencyLimit, StaysAtTheOptionUnlessTheServerThrottles) {
  storage::http::ConcurrencyLimit limit(64);
  EXPECT_EQ(limit.depth(), 64U);
  for (const long status : {0, 206, 404, 500}) EXPECT_EQ(depth_after(limit, 200, status), 64U);
}

TEST(ConcurrencyLimit, HalvesOnceForABurstOfThrottlingAndRecovers) {
  storage::http::ConcurrencyLimit limit(64);
  EXPECT_EQ(depth_after(limit, 10, 503), 32U);
  EXPECT_EQ(depth_after(limit, 100, 500), 32U);
  EXPECT_EQ(depth_after(limit, 32, 206), 33U);
  EXPECT_EQ(depth_after(limit, 33, 206, std::chrono::minutes(1)), 64U);
}

TEST(ConcurrencyLimit, NeverFallsBelowOne) {
  storage::http::ConcurrencyLimit limit(2);
  for (int second = 0; second < 3; ++second)
    EXPECT_EQ(depth_after(limit, 1, 429, std::chrono::seconds(second)), 1U);
}

}  // namespace
}  // namespace headrace::test
