#include "rig.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;
using testing::Key;

class Load : public Rig {};

TEST_P(Load, EveryRouteGivesTheStoredBytes) {
  TestModel model = mixed_model(random, 60);
  model.push_back(random_tensor(random, {"f4", DType::f4, {6, 3}}));
  model.push_back(random_tensor(random, {"f6", DType::f6_e2m3, {5, 8}}));
  model.push_back(random_tensor(random, {"large", DType::bf16, {1500, 1001}}));
  const fs::path path = folder.write("model", serialise(model));
  faults.short_reads = true;
  for (const Route route : every_route) {
    const Loaded loaded = load(path, options(route));
    expect_model(loaded, model);
    EXPECT_THAT(loaded.report.routes, ElementsAre(Key(route)));
    EXPECT_EQ(loaded.report.device, to_string(device_id()));
    EXPECT_FALSE(loaded.report.not_direct.empty());
    EXPECT_EQ(loaded.metadata.at("made"), "by a test");
  }
}

TEST_P(Load, SlicesAndConvertsOnEveryRoute) {
  const std::array<std::optional<DType>, 4> dtypes{std::nullopt, DType::bf16, DType::f64,
                                                   DType::f8_e4m3};
  for (std::size_t round = 0; round < 12; ++round) {
    const TestModel model = mixed_model(random, 24);
    LoadOptions chosen = options(every_route.at(round % 3));
    chosen.dtype = dtypes.at(round % 4);
    TestModel wanted;
    for (const Stored& tensor : model) {
      const auto& slices = chosen.slices[tensor.info.name] =
          random_slices(random, tensor.info.shape);
      wanted.push_back(expected(tensor, slices, chosen.dtype));
    }
    expect_model(load(folder.write("model", serialise(model)), chosen), wanted);
  }
}

TEST_P(Load, AColumnSliceOfWideRowsIsRight) {
  const Stored matrix = random_tensor(random, {"t", DType::f32, {64, 16384}});
  LoadOptions sliced = options();
  sliced.slices["t"] = {{}, {100, 1124}};
  expect_model(load(folder.write("wide", serialise({matrix})), sliced),
               {expected(matrix, sliced.slices["t"])});
}

TEST_P(Load, ARowSliceReadsOnlyItsOwnBytes) {
  const TestModel model{random_tensor(random, {"w", DType::f32, {1024, 1024}})};
  const fs::path path = folder.write("model", serialise(model));
  for (const Route route : every_route) {
    LoadOptions chosen = options(route);
    chosen.slices["w"] = {{100, 164}};
    const Loaded loaded = load(path, chosen);
    expect_model(loaded, {expected(model[0], chosen.slices["w"])});
    EXPECT_LE(loaded.report.storage_bytes, loaded.report.bytes + 2 * page_size());
  }
}

TEST_P(Load, SlicesSubByteTypesOnlyOnWholeBytes) {
  const Stored packed = random_tensor(random, {"w", DType::f4, {4, 16}});
  const fs::path path = folder.write("model", serialise({packed}));
  LoadOptions chosen = options();
  chosen.slices["w"] = {{1, 3}, {4, 10}};
  expect_model(load(path, chosen), {{{"w", DType::f4, {2, 6}},
                                     packed.bytes.substr(10, 3) + packed.bytes.substr(18, 3)}});
  chosen.slices["w"] = {{}, {1, 3}};
  EXPECT_TRUE(fails([&] { load(path, chosen); }, ErrorKind::argument, "split its bytes"));
}

TEST_P(Load, SelectsByGlobAndFilter) {
  const TestModel model = even_model(30, 100'000);
  const fs::path path = folder.write("model", serialise(model));
  LoadOptions chosen = options();
  chosen.names = {"t0000[12]", "*29"};
  chosen.filter = [](const std::string& name) { return name != "t00002"; };
  const Loaded loaded = load(path, chosen);
  expect_model(loaded, {model[1], model[29]});
  EXPECT_EQ(loaded.report.storage_bytes, 200'000U);
  chosen.names = {"t00001", "nothing*"};
  EXPECT_TRUE(fails([&] { load(path, chosen); }, ErrorKind::argument, "'nothing*'"));
}

TEST_P(Load, ManySmallTensorsShareTheirReads) {
  const TestModel model = even_model(2500, 501);
  std::atomic<int> reads = 0;
  faults.before_read = [&](auto&&...) { ++reads; };
  expect_model(load(folder.write("model", serialise(model)), options(Route::staged)), model);
  EXPECT_LT(reads, 20);
}

TEST_P(Load, TensorsOutliveTheEngineAndLaterLoads) {
  const TestModel first = even_model(10, 2 * MiB);
  const TestModel second = even_model(11, 2 * MiB);
  Loaded kept;
  {
    const LoadOptions chosen = options();
    kept = load(folder.write("first", serialise(first)), chosen);
    expect_model(load(folder.write("second", serialise(second)), chosen), second);
  }
  expect_model(kept, first);
}

TEST_P(Load, ManyThreadsShareAnEngine) {
  const TestModel model = mixed_model(random, 40);
  const fs::path path = folder.write("model", serialise(model));
  const LoadOptions shared = options();
  std::vector<std::future<Loaded>> loads;
  loads.reserve(6);
  for (std::size_t i = 0; i < 6; ++i) {
    loads.push_back(std::async(std::launch::async, [&, i] {
      LoadOptions chosen = shared;
      chosen.require = every_route.at(i % 3);
      return load(path, chosen);
    }));
  }
  for (auto& loaded : loads) expect_model(loaded.get(), model);
}

TEST_P(Load, AColdLoadLeavesThePageCacheUnfilled) {
  const TestModel model = even_model(8, MiB);
  const fs::path path = folder.write("model", serialise(model));
  if (!evict(path)) GTEST_SKIP() << "this file system cannot drop its cache";
  const Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.routes, ElementsAre(Key(Route::staged)));
  EXPECT_LE(cached_bytes(path), 64 * KiB);
}

TEST_P(Load, AHalfCachedFileTakesBothRoutes) {
  const TestModel model = even_model(8, MiB);
  const fs::path path = folder.write("model", serialise(model));
  if (!evict(path, 4 * MiB)) GTEST_SKIP() << "this file system cannot drop its cache";
  Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_GT(loaded.report.routes[Route::cached], 3 * MiB);
  EXPECT_GT(loaded.report.routes[Route::staged], 3 * MiB);
}

TEST_P(Load, OnFewCoresAGpuTakesCachedPagesInPlace) {
  const TestModel model = even_model(4, 4 * MiB);
  settings = {};
  cores = 1;
  const fs::path path = folder.write("model", serialise(model));
  const Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_GE(loaded.report.routes.at(device_id().is_host() ? Route::cached : Route::mapped),
            15 * MiB);
  settings.mapped = false;
  EXPECT_THAT(load(path, options()).report.routes, ElementsAre(Key(Route::cached)));
}

TEST_P(Load, AnUnavailableRouteFailsBeforeAnyByteMoves) {
  const Folder memory("/dev/shm");
  const fs::path path = memory.write("model", serialise(even_model(4, MiB)));
  faults.before_read = [](auto&, Extent extent, bool) { EXPECT_LT(extent.end(), 4096U); };
  EXPECT_TRUE(fails([&] { load(path, options(Route::direct)); }, ErrorKind::route, "'direct'"));
  EXPECT_TRUE(fails([&] { load(path, options(Route::staged)); }, ErrorKind::route, "tmpfs"));
}

INSTANTIATE_TEST_SUITE_P(On, Load, testing::ValuesIn(every_hardware), hardware_name);

class Budget : public Rig {};

TEST_P(Budget, BoundsPinnedMemoryOnEveryRoute) {
  const TestModel model = even_model(20, MiB);
  const fs::path path = folder.write("model", serialise(model));
  LoadOptions chosen = options();
  for (const Route route : every_route) {
    chosen.require = route;
    expect_model(load(path, chosen), model);
  }
  EXPECT_GT(deferred.usage().peak_pinned, 0U);
  EXPECT_LE(deferred.usage().peak_pinned, settings.pinned_budget);
}

TEST_P(Budget, ASecondCoreCopiesWhileTheFirstPins) {
  const TestModel model = even_model(12, 4 * MiB);
  settings = {.pinned_budget = 128 * MiB, .chunk_size = MiB};
  cores = 2;
  std::promise<void> copying;
  std::once_flag once;
  deferred.set({.hold_mappings = copying.get_future()});
  faults.before_read = [&](auto&, Extent extent, bool) {
    if (extent.offset > MiB) std::call_once(once, [&] { copying.set_value(); });
  };
  const Loaded loaded = load(folder.write("model", serialise(model)), options());
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.routes, ElementsAre(Key(Route::cached), Key(Route::mapped)));
  EXPECT_LE(deferred.usage().peak_pinned, settings.pinned_budget);
}

TEST_P(Budget, AColumnSliceNeverHoldsTheWholeTensor) {
  const TestModel model{random_tensor(random, {"w", DType::f32, {1024, 1024}})};
  LoadOptions chosen = options();
  chosen.slices["w"] = {{}, {128, 256}};
  const Loaded loaded = load(folder.write("model", serialise(model)), chosen);
  expect_model(loaded, {expected(model[0], chosen.slices["w"])});
  EXPECT_EQ(deferred.usage().peak_allocated, loaded.report.bytes);
}

TEST_P(Budget, AModelTooBigIsRefusedBeforeAnyAllocation) {
  deferred.set({.capacity = 3'000'000});
  const fs::path path = folder.write("model", serialise(even_model(4, 1'000'000)));
  EXPECT_TRUE(fails([&] { load(path, options()); }, ErrorKind::out_of_memory,
                    "4.00 MB is needed and 3.00 MB is free"));
  EXPECT_EQ(deferred.usage().peak_allocated, 0U);
}

INSTANTIATE_TEST_SUITE_P(On, Budget, testing::Values(Hardware::deferred), hardware_name);

}  // namespace
}  // namespace headrace::test
