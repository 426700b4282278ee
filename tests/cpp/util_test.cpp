// Cancellation scopes, the typed causes of errors, and merging reports.
#include <gmock/gmock.h>

#include <cerrno>
#include <stdexcept>
#include <thread>

#include "headrace/report.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::test {
namespace {

TEST(Cancellation, OnlyTheInnermostCheckRunsAndAnEmptyOneDoesNotCount) {
  std::string calls;
  const CancelScope outer([&] { calls += 'o'; });
  {
    const CancelScope inner([&] { calls += 'i'; });
    const CancelScope empty(std::function<void()>{});
    check_cancelled();
    const auto draining = CancelScope::uninterruptible();
    check_cancelled();
  }
  check_cancelled();
  EXPECT_EQ(calls, "io");
}

TEST(Cancellation, ACheckThatWaitsIsNotCalledAgainUntilItHasEnded) {
  int calls = 0;
  const CancelScope scope([&] {
    if (++calls < 10) check_cancelled();
    throw std::domain_error("stop");
  });
  EXPECT_THROW(check_cancelled(), std::domain_error);
  EXPECT_THROW(check_cancelled(), std::domain_error);
  EXPECT_EQ(calls, 2);
}

TEST(Cancellation, AwaitedWorkSeesItsTokenAndEndsBeforeTheExceptionLeaves) {
  const CancelScope scope([] { throw std::domain_error("stop"); });
  std::atomic<bool> has_ended = false;
  std::jthread worker;
  const auto start = [&](CancelToken token, const DoneCallback& done) {
    worker = std::jthread([&has_ended, token, done] {
      while (!token.is_cancelled()) std::this_thread::yield();
      has_ended = true;
      done(std::make_exception_ptr(cancelled_error()));
    });
  };
  EXPECT_THROW(await(start), std::domain_error);
  EXPECT_TRUE(has_ended);
}

TEST(Cancellation, AFailureInParallelForCancelsTheOtherCalls) {
  const auto each = [](std::size_t i) {
    if (i == 3) throw std::domain_error("stop");
    for (;; std::this_thread::yield()) check_cancelled();
  };
  EXPECT_THROW(parallel_for(4, each), std::domain_error);
}

TEST(ErrorCauses, OnlyASystemCallsErrnoImpliesACause) {
  EXPECT_EQ(system_failure("f", "write", EDQUOT).cause(), ErrorCause::no_space);
  EXPECT_EQ(system_failure("f", "write", EDQUOT).system_error(), EDQUOT);
  EXPECT_EQ(Error(ErrorKind::storage, "", EACCES).cause(), ErrorCause::system);
  EXPECT_EQ(Error(ErrorKind::storage, "").cause(), ErrorCause::none);
}

TEST(ErrorCauses, ACauseHasItsUsualErrnoAndSurvivesRewording) {
  const Error error = with_message({ErrorKind::storage, "old", ErrorCause::denied}, "new");
  EXPECT_STREQ(error.what(), "new");
  EXPECT_EQ(error.cause(), ErrorCause::denied);
  EXPECT_EQ(error.system_error(), EACCES);
}

class ReportMerge : public testing::Test {
 protected:
  Report total{.bytes = 1,
               .seconds = 2,
               .device = "cuda:1",
               .threads = 4,
               .routes = {{Route::cached, 1}},
               .verified = true,
               .fallbacks = {{"a", "first", ""}},
               .unexpected = {"x", "y"}};
  const Report other{.bytes = 10,
                     .seconds = 3,
                     .device = "cpu,cuda:1",
                     .threads = 2,
                     .routes = {{Route::cached, 3}, {Route::staged, 7}},
                     .fallbacks = {{"a", "second", ""}, {"b", "", ""}},
                     .missing = {"m"},
                     .unexpected = {"y", "z"},
                     .snapshot = {{"host", 10}}};
};

TEST_F(ReportMerge, StepsAddUp) {
  total.merge(other);
  const Report wanted{.bytes = 11,
                      .seconds = 5,
                      .device = "cuda:1,cpu",
                      .threads = 4,
                      .routes = {{Route::cached, 4}, {Route::staged, 7}},
                      .fallbacks = {{"a", "first", ""}, {"b", "", ""}},
                      .missing = {"m"},
                      .unexpected = {"y"},
                      .snapshot = {{"host", 10}}};
  EXPECT_EQ(total.to_json(), wanted.to_json());
}

TEST_F(ReportMerge, AnotherHopOfTheSameBytesAddsOnlyItsFallbacks) {
  Report wanted = total;
  wanted.fallbacks.push_back({"b", "", ""});
  total.merge(other, Report::Merge::same_bytes);
  EXPECT_EQ(total.to_json(), wanted.to_json());
}

}  // namespace
}  // namespace headrace::test
