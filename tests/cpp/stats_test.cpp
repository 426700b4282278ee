#include <numeric>
#include <thread>

#include "rig.hpp"
#include "telemetry/counters.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::uint64_t count_of(const Histogram& histogram) {
  return std::reduce(histogram.counts.begin(), histogram.counts.end());
}

class Counted : public Rig {
 protected:
  template <class Key>
  std::uint64_t rise(std::map<Key, std::uint64_t> Stats::* counts,
                     const std::type_identity_t<Key>& key) {
    return (stats().*counts)[key] - (before.*counts)[key];
  }

  Stats before = stats();
  const TestModel model = even_model(4, MiB);
  const fs::path path = folder.write("model", serialise(model));
};

TEST_P(Counted, EveryByteCountsByItsRouteDeviceAndReason) {
  faults.is_cached = [](Extent extent) { return extent.offset < 2 * MiB; };
  const Report report = load(path, options()).report;
  ASSERT_EQ(report.routes.size(), 2U);
  for (const auto& [route, bytes] : report.routes) EXPECT_EQ(rise(&Stats::routes, route), bytes);
  EXPECT_EQ(rise(&Stats::devices, report.device), 4 * MiB);
  EXPECT_EQ(rise(&Stats::not_direct, report.not_direct.at(0).code), 4 * MiB);
  EXPECT_GE(stats().operations - before.operations, 4 * MiB / settings.chunk_size);
  for (const Traffic& traffic : stats().traffic) {
    EXPECT_GT(count_of(traffic.storage_latency), 0U);
    EXPECT_EQ(count_of(traffic.storage_latency), count_of(traffic.queue_depth));
  }
}

TEST_P(Counted, AnEngineWithoutCountersLeavesNoMark) {
  settings.counters = false;
  load(path, options());
  EXPECT_EQ(stats().bytes, before.bytes);
  EXPECT_EQ(stats().caller_wait_seconds, before.caller_wait_seconds);
}

TEST_P(Counted, RetriesAndFailuresCount) {
  faults.short_reads = true;
  load(path, options(Route::staged));
  EXPECT_GT(rise(&Stats::retries, "short_count"), 0U);

  faults.is_cached = [](Extent) { return false; };
  faults.uncached_errno = EINVAL;
  const Report report = load(path, options()).report;
  EXPECT_GT(rise(&Stats::retries, "o_direct_refused"), 0U);
  EXPECT_EQ(rise(&Stats::not_direct, report.not_direct.at(0).code), 8 * MiB);
  EXPECT_EQ(stats().errors, before.errors);

  faults.uncached_errno = EIO;
  EXPECT_THROW(load(path, options()), Error);
  EXPECT_THROW(load(path, options(Route::direct)), Error);
  EXPECT_EQ(rise(&Stats::errors, "storage"), 1U);
  EXPECT_EQ(rise(&Stats::errors, "route"), 1U);
}

TEST_P(Counted, ThePoolShowsWhileItsEngineLives) {
  const auto pool = [&] {
    const auto pools = stats().pools;
    const auto found = std::ranges::find(pools, to_string(device_id()), &PoolUse::device);
    return found == pools.end() ? PoolUse() : *found;
  };
  const PoolUse others = pool();
  std::atomic<bool> was_in_use = false;
  faults.before_read = [&](auto&, auto, bool cached) {
    if (!cached && pool().used > 0) was_in_use = true;
  };
  {
    const LoadOptions chosen = options(Route::staged);
    load(path, chosen);
    EXPECT_TRUE(was_in_use);
    EXPECT_EQ(pool().used, 0U);
    EXPECT_GT(pool().peak, others.peak);
    EXPECT_LE(pool().capacity - others.capacity, settings.pinned_budget);
  }
  EXPECT_EQ(pool().capacity, others.capacity);
}

TEST_P(Counted, AStreamWaitsForDataOnlyOnceItsOwnWorkHasEnded) {
  if (GetParam() == Hardware::host) GTEST_SKIP() << "the host has no streams";
  constexpr double delay = 0.1;
  faults.before_read = [&](auto&, auto, auto) { std::this_thread::sleep_for(from_seconds(delay)); };
  const File file(path, OpenMode::read, options().engine);
  const Region buffer = upload(Bytes(4096, 'x'));
  hold_stream();
  FileTransfer transfer = file.read(buffer, 0, {.stream = scribble_later(buffer)});
  // The first check for cancellation comes when the caller has waited for 50 ms.
  transfer.result([&] { finish_scribbling(); });
  const double caller = stats().caller_wait_seconds - before.caller_wait_seconds;
  const double stream = stats().stream_wait_seconds - before.stream_wait_seconds;
  EXPECT_GE(stream, delay);
  EXPECT_GE(caller - stream, 0.049);
}

INSTANTIATE_TEST_SUITE_P(, Counted, testing::ValuesIn(every_hardware), hardware_name);

class Diagnoses : public testing::Test {
 protected:
  // One window of reads, each of which took this long.
  void read(double seconds, unsigned depth, std::uint64_t size = 4 * MiB, int count = 300) {
    now += telemetry::Window::length;
    for (int i = 0; i < count; ++i) {
      counters->count({{DeviceId(), 0, Direction::read, Route::staged},
                       "file",
                       "",
                       "host_memory",
                       size,
                       size,
                       1,
                       depth,
                       {"read", now - from_seconds(seconds), now}});
    }
  }

  // Those that depend on this process's own CPU time are tested apart.
  std::vector<std::string> found() const {
    auto all = codes(counters->collect().diagnoses);
    std::erase(all, "system_time_high");
    return all;
  }

  const std::unique_ptr<telemetry::Counters> counters = std::make_unique<telemetry::Counters>();
  Clock::time_point now = Clock::now();
};

TEST_F(Diagnoses, LatencyThatRisesAtAFlatDepth) {
  for (const double seconds : {0.02, 0.02, 0.02, 0.021}) read(seconds, 16);
  EXPECT_THAT(found(), IsEmpty());
  for (const double seconds : {0.05, 0.05}) read(seconds, 16);
  EXPECT_THAT(found(), ElementsAre("latency_rising"));
  EXPECT_THAT(counters->collect().diagnoses[0].message, HasSubstr("from 20 to 50 ms"));
}

TEST_F(Diagnoses, ADeeperQueueExplainsLatency) {
  for (const unsigned depth : {8U, 8U, 32U, 32U}) read(0.001 * depth, depth);
  EXPECT_THAT(found(), IsEmpty());
}

TEST_F(Diagnoses, SoDoLargerReads) {
  for (const unsigned size : {1U, 1U, 4U, 4U}) read(0.005 * size, 16, size * MiB);
  EXPECT_THAT(found(), IsEmpty());
}

TEST_F(Diagnoses, TinyReads) {
  read(0.001, 16, 4 * KiB, 100);
  EXPECT_THAT(found(), IsEmpty());
  read(0.001, 16, 4 * KiB, 1000);
  EXPECT_THAT(found(), ElementsAre("tiny_reads"));
}

TEST_F(Diagnoses, AShallowQueueIsStarvedOnlyIfSomeoneWaitsForIt) {
  read(0.01, 1);
  EXPECT_THAT(found(), IsEmpty());
  counters->count_wait(3, 0);
  EXPECT_THAT(found(), ElementsAre("queue_starved"));
}

TEST_F(Diagnoses, MuchSystemTimeForFewBytes) {
  Stats stats{.bytes = 10'000'000'000, .user_seconds = 0.5, .system_seconds = 4};
  EXPECT_THAT(telemetry::diagnose(stats, {}), IsEmpty());
  stats.system_seconds = 18;
  EXPECT_THAT(codes(telemetry::diagnose(stats, {})), ElementsAre("system_time_high"));
}

TEST_F(Diagnoses, AValueOnABoundFallsUnderIt) {
  read(0.001024, 16, MiB, 1);
  read(0.0010241, 17, MiB, 1);
  const std::string text = counters->collect().to_prometheus();
  for (const auto* line :
       {"le=\"0.001024\"} 1\n", "le=\"0.002048\"} 2\n", "le=\"16\"} 1\n", "le=\"32\"} 2\n"}) {
    EXPECT_THAT(text, HasSubstr(line));
  }
}

TEST_F(Diagnoses, EverNewMountsDoNotMakeTheCountersGrow) {
  for (std::uint64_t drive = 1U << 30U; drive < (1U << 30U) + 1000; ++drive) {
    counters->count({.key = {DeviceId(), drive}, .bytes = 1});
  }
  EXPECT_LT(counters->collect().traffic.size(), 200U);
  EXPECT_EQ(counters->collect().bytes, 1000U);
}

TEST(Prometheus, OddNamesStayInTheirLabels) {
  const Stats stats{.traffic = {{"cpu", "/a\"b\\c\nd\xff} 1", "read"}}};
  EXPECT_THAT(stats.to_prometheus(), HasSubstr(R"(mount="/a\"b\\c\\u000ad\\xff} 1",direction)"));
}

}  // namespace
}  // namespace headrace::test
