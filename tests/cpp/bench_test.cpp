#include <set>
#include <thread>

#include "rig.hpp"
#include "tools/bench/conclusions.hpp"
#include "tools/bench/measure.hpp"

namespace headrace::test {
namespace {

using namespace tools::bench;
using testing::ElementsAre;
using testing::Pair;

std::vector<Extent> requests_of(const tools::bench::Workload& workload) {
  tools::bench::WorkloadRun run(workload);
  std::vector<Extent> all;
  while (const auto extent = run.next(0)) all.push_back(*extent);
  return all;
}

TEST(BenchRun, OnePassAsksForEachBlockOnce) {
  for (const bool random : {false, true}) {
    for (const std::uint64_t blocks : {1U, 2U, 1000U, 1024U}) {
      const std::uint64_t size = blocks * 512;
      const auto all = requests_of({false, random, 512, 1, 7, size, 0, size, 3});
      std::set<std::uint64_t> offsets;
      std::size_t neighbours = 0;
      for (std::size_t i = 0; i < all.size(); ++i) {
        offsets.insert(all[i].offset);
        neighbours += i > 0 && all[i].offset == all[i - 1].end() ? 1U : 0U;
      }
      EXPECT_EQ(std::pair(all.size(), offsets.size()), std::pair(blocks, blocks));
      EXPECT_EQ(std::pair(*offsets.begin(), *offsets.rbegin() + 512), std::pair(7UL, 7 + size));
      EXPECT_TRUE(blocks < 3 || (random ? neighbours < 20 : neighbours >= blocks - 2));
    }
  }
}

TEST(BenchPrediction, ScalesAllButTheFixedPart) {
  const tools::bench::ScratchTimes times{.bytes = 1000, .warm_seconds = 0.25, .fixed_seconds = 0.5};
  const auto predicted = [&](const char* job, double rate, std::uint64_t bytes) {
    return tools::bench::predict_seconds({.job = job, .rate = rate}, times, bytes);
  };
  EXPECT_DOUBLE_EQ(predicted("warm_load", 4000, 100'000), 25.5);
  EXPECT_DOUBLE_EQ(predicted("cold_load", 100, 1000), 10);
  EXPECT_DOUBLE_EQ(predicted("cold_load", 100, 100'000), 950.5);
  // At most an eighth of a job on a drive counts as fixed.
  EXPECT_DOUBLE_EQ(predicted("save", 1000, 100'000), 87.625);
}

TEST(BenchRun, BlocksOfARangeStayInTheFile) {
  for (const bool random : {false, true}) {
    std::set<std::uint64_t> sizes;
    for (const Extent& extent :
         requests_of({false, random, 100, 1, 0, 1050, 0, 50'000, 0, 1, 150, 400})) {
      sizes.insert(extent.size);
      EXPECT_LE(extent.end(), 1050U);
    }
    EXPECT_THAT(sizes, ElementsAre(100, 250, 400));
  }
}

TEST(BenchRun, TheSlowestRequestsShowInTheHighPercentile) {
  const auto request = [](unsigned, Extent extent) {
    if (extent.offset < 2) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return std::map<Route, std::uint64_t>{{Route::staged, 1}};
  };
  const tools::bench::Measurement result = tools::bench::run_on_threads(
      {.block = 1, .depth = 3, .size = 100, .max_bytes = 100}, request);
  EXPECT_EQ(result.operations, 100U);
  EXPECT_THAT(result.routes, ElementsAre(Pair(Route::staged, 100)));
  EXPECT_GE(result.p99, 0.049);
  EXPECT_LT(result.p50, result.p99);
}

class BenchHops : public Rig {
 protected:
  const fs::path path = folder.write("file", random_bytes(random, MiB));
  const tools::bench::Workload pass{.block = 64 * KiB, .depth = 4, .size = MiB, .max_bytes = MiB};
  const tools::bench::RandomMemory memory{256 * KiB};
};

TEST_P(BenchHops, TheDiskIsReadWholeAndItsErrorsAreThrown) {
  std::atomic<std::uint64_t> read = 0;
  faults.before_read = [&](auto&, Extent extent, bool cached) { read += cached ? 0 : extent.size; };
  const Engine engine = *options().engine;
  EXPECT_EQ(tools::bench::measure_disk(*Runtime::of(engine).open(storage::Location::local(path)),
                                       memory.bytes(), pass)
                .bytes,
            MiB);
  EXPECT_EQ(read, MiB);
  faults.uncached_errno = EIO;
  EXPECT_THROW(tools::bench::measure_disk(*Runtime::of(engine).open(storage::Location::local(path)),
                                          memory.bytes(), pass),
               Error);
}

TEST_P(BenchHops, TheLinkMovesTheHostsBytesAndARouteTellsHowItRan) {
  const Engine engine = *options().engine;
  const Bytes sent(reinterpret_cast<const char*>(memory.bytes().data()), 256 * KiB);
  tools::bench::DeviceLink link(Runtime::of(engine).pipeline(device_id()).device(), memory.bytes());
  EXPECT_TRUE(same_values(download(link.device_memory()), sent));
  EXPECT_EQ(link.measure(pass).bytes, MiB);
  const File file(path, OpenMode::read, engine);
  EXPECT_THAT(tools::bench::measure_route(file, Route::staged, link.device_memory(), pass).routes,
              ElementsAre(Pair(Route::staged, MiB)));
  EXPECT_TRUE(
      tools::bench::why_route_unavailable(file, Route::direct, false, link.device_memory()));
}

INSTANTIATE_TEST_SUITE_P(, BenchHops, testing::ValuesIn(every_hardware), hardware_name);

tools::bench::Measurement at(const char* subject, std::uint64_t block, unsigned depth,
                             double gigabytes) {
  return {.subject = subject,
          .workload = {.block = block, .depth = depth},
          .bytes = static_cast<std::uint64_t>(gigabytes * 1e9),
          .seconds = 1};
}

tools::bench::Survey survey_of(
    std::initializer_list<std::pair<std::uint64_t, std::vector<double>>> disk) {
  tools::bench::Survey survey;
  for (const auto& [block, rates] : disk) {
    for (std::size_t i = 0; i < rates.size(); ++i) {
      survey.measurements.push_back(at("disk", block, 1U << i, rates[i]));
    }
  }
  survey.knees = tools::bench::find_knees(survey.measurements);
  return survey;
}

TEST(BenchConclusions, TheKneeIsTheFirstDepthNearTheBestRate) {
  const auto knees = survey_of({{MiB, {1, 2, 2.9, 3, 2.95}}, {4 * MiB, {1, 2, 4}}}).knees;
  ASSERT_EQ(knees.size(), 2U);
  EXPECT_EQ(std::pair(knees[0].at.workload.depth, knees[0].is_reached), std::pair(4U, true));
  EXPECT_FALSE(knees[1].is_reached);
  EXPECT_EQ(survey_of({{MiB, {1.1, 1.07, 1.14, 1.09, 1.28}}}).knees[0].at.workload.depth, 1U)
      << "one lucky run is no rise";
}

TEST(BenchConclusions, OnlyAClearGainMovesTheCeilingFromTheDefaults) {
  const tools::bench::Measurement defaults = tools::bench::median_of(
      {at("disk", 4 * MiB, 16, 9), at("disk", 4 * MiB, 16, 1), at("disk", 4 * MiB, 16, 2)});
  EXPECT_EQ(tools::bench::drive_ceiling(defaults, at("disk", MiB, 4, 2.3)).rate(), 2e9);
  EXPECT_EQ(tools::bench::drive_ceiling(defaults, at("disk", MiB, 4, 3)).rate(), 3e9);
}

TEST(BenchConclusions, TuningLeavesTheChunkUnlessALargerOneIsClearlyFaster) {
  const auto tuned = [](double large) {
    return tools::bench::tuning_for(
        survey_of({{4 * MiB, {1, 2, 3, 4, 4}}, {16 * MiB, {1, 2, 3, 3.3, large, large}}}), 16);
  };
  EXPECT_THAT(tuned(4.2), ElementsAre(Pair("chunk_size", 4 * MiB), Pair("pinned_budget", 256 * MiB),
                                      Pair("queue_depth", 16), Pair("threads", 14)));
  EXPECT_THAT(tuned(8), ElementsAre(Pair("chunk_size", 16 * MiB), Pair("pinned_budget", 1024 * MiB),
                                    Pair("queue_depth", 32), Pair("threads", 14)));
}

TEST(BenchConclusions, ASlowLinkIsTheBottleneckAndNeedsFewThreads) {
  tools::bench::Survey survey;
  for (const unsigned threads : {1U, 2U, 4U, 8U, 16U}) {
    survey.measurements.push_back(at("page_cache", 4 * MiB, threads, 5 * threads));
  }
  survey.ceilings = {{"page_cache_read", survey.measurements.back()},
                     {"disk_read", at("disk", MiB, 8, 3)},
                     {"link_to_gpu", at("link", MiB, 8, 12)}};
  const auto bottleneck = [&](tools::bench::JobResult job) {
    tools::bench::find_bottleneck(job, survey.ceilings);
    return job.slowest_hop + (job.is_hop_bound ? "" : ", not reached");
  };
  EXPECT_EQ(bottleneck({"warm_load", 11e9}), "link_to_gpu");
  EXPECT_EQ(bottleneck({"cold_load", 2.9e9}), "disk_read");
  EXPECT_EQ(bottleneck({"cold_load", 1e9}), "disk_read, not reached");
  EXPECT_EQ(bottleneck({"save", 1e9}), ", not reached");
  EXPECT_EQ(tools::bench::tuning_for(survey, 16).at("threads"), 4U);
  survey.ceilings["link_to_gpu"] = at("link", MiB, 8, 100);
  EXPECT_EQ(bottleneck({"warm_load", 70e9}), "page_cache_read");
  EXPECT_EQ(bottleneck({"warm_load", 20e9, {{Route::mapped, 1}}}), "link_to_gpu, not reached");
  EXPECT_EQ(tools::bench::tuning_for(survey, 16).at("threads"), 14U);
}

}  // namespace
}  // namespace headrace::test
