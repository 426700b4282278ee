#include <future>

#include "rig.hpp"
#include "util/error.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Tensors = std::map<std::string, Tensor>;
using Places = std::map<std::string, std::uint64_t>;

class Saving : public Rig {
 protected:
  // Views of one matrix that are transposed, backward, expanded and gapped.
  void add_views(Tensors& tensors, TestModel& model) {
    constexpr std::int64_t rows = 301;
    constexpr std::int64_t columns = 203;
    const Bytes matrix = random_bytes(random, rows * columns * 4);
    const Region memory = upload(matrix);
    const auto add = [&](const char* name, std::int64_t start, Shape shape,
                         std::vector<std::int64_t> strides) {
      Bytes bytes;
      for (std::int64_t i = 0; std::cmp_less(i, shape[0]); ++i) {
        for (std::int64_t j = 0; std::cmp_less(j, shape[1]); ++j) {
          bytes.append(matrix, static_cast<std::size_t>(start + i * strides[0] + j * strides[1]),
                       4);
        }
      }
      model.push_back({{name, DType::i32, shape}, bytes});
      tensors[name] = {DType::i32, shape, memory, strides, static_cast<std::uint64_t>(start)};
    };
    add("transposed", 0, {columns, rows}, {4, columns * 4});
    add("backward", rows * columns * 4 - 4, {rows, columns}, {-columns * 4, -4});
    add("expanded", 8, {500, 100}, {0, 4});
    add("gapped", 12, {rows, 150}, {columns * 4, 4});
  }

  SaveOptions saving(std::optional<Route> require = std::nullopt) {
    return {.require = require, .engine = options().engine};
  }

  void expect_saved(const fs::path& source, const TestModel& model) {
    LoadOptions loading = options();
    loading.verify = Verify::always;
    expect_model(load(source, loading), model);
  }

  static std::vector<std::string> names_in(const fs::path& where) {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(where))
      names.push_back(entry.path().filename());
    std::ranges::sort(names);
    return names;
  }

  const fs::path path = folder.path() / "model.safetensors";
};

TEST_P(Saving, EveryRouteWritesTheSameFile) {
  TestModel model = mixed_model(random, 40);
  Tensors tensors = on_device(model);
  add_views(tensors, model);
  faults.short_reads = true;
  const Report report = save(tensors, path, saving());
  EXPECT_EQ(report.device, to_string(device_id()));
  const Bytes first = read_file(path);
  EXPECT_EQ((first.size() - report.bytes) % 4096, 0U);
  expect_saved(path, model);
  EXPECT_GT(verify(path, options()).bytes, 0U);
  for (const Route route : {Route::staged, Route::cached}) {
    EXPECT_GT(save(tensors, path, saving(route)).routes.at(route), report.bytes * 9 / 10);
    EXPECT_TRUE(same_values(read_file(path), first));
  }
  faults.uncached_errno = EINVAL;  // each chunk is summed, refused, and then sent again
  EXPECT_THAT(codes(save(tensors, path, saving()).fallbacks),
              testing::Contains("o_direct_refused"));
  EXPECT_TRUE(same_values(read_file(path), first));
  EXPECT_THAT(names_in(folder.path()), ElementsAre("model.safetensors"));
}

TEST_P(Saving, ManyShardsOfHostAndDeviceTensorsMakeOneModel) {
  const TestModel model = even_model(150, 30'001);
  Tensors tensors = on_device(model);
  for (std::size_t i = 0; i < model.size(); i += 3) {
    tensors[model[i].info.name].memory = {
        reinterpret_cast<std::byte*>(const_cast<char*>(model[i].bytes.data())), 30'001};
  }
  SaveOptions sharded = saving();
  sharded.max_shard_size = 70'000;
  sharded.metadata = {{"a", "b"}};
  save(tensors, folder.path(), sharded);
  save_async(tensors, folder.path(), sharded).result();
  EXPECT_EQ(names_in(folder.path()).size(), 76U);
  expect_saved(folder.path(), model);
  EXPECT_EQ(load(folder.path(), options()).metadata, sharded.metadata);
}

TEST_P(Saving, ASnapshotGoesWhereTheBudgetsAllow) {
  TestModel model = even_model(8, 256 * KiB);
  Tensors tensors = on_device(model);
  const auto places = [&](std::uint64_t on_gpu, std::uint64_t on_host) {
    settings.snapshot_gpu_budget = on_gpu;
    settings.snapshot_host_budget = on_host;
    const Report report = save_async(tensors, path, saving()).result();
    expect_saved(path, model);
    return report.snapshot;
  };
  const bool is_host = device_id().is_host();
  EXPECT_EQ(places(0, 0), (Places{{"streamed", 2 * MiB}}));
  EXPECT_EQ(places(0, 2 * MiB), (Places{{is_host ? "host" : "pinned", 2 * MiB}}));
  EXPECT_EQ(places(MiB, 600 * KiB),
            is_host ? (Places{{"host", 512 * KiB}, {"streamed", 1536 * KiB}})
                    : (Places{{"gpu", MiB}, {"pinned", 512 * KiB}, {"streamed", 512 * KiB}}));
  add_views(tensors, model);
  for (const Stored& tensor : mixed_model(random, 30)) {
    model.push_back(tensor);
    tensors.merge(on_device({tensor}));
  }
  EXPECT_EQ(places(0, 64 * MiB).size(), 1U);
  EXPECT_EQ(places(64 * MiB, 0).size(), 1U);
  EXPECT_TRUE(places(2 * MiB, 700 * KiB).contains("streamed"));
}

TEST_P(Saving, ASnapshotIsWrittenAfterItsSourcesHaveGone) {
  const TestModel model = even_model(4, 100'000);
  std::promise<void> may_write;
  faults.before_write = [ready = may_write.get_future().share()](auto&, Extent) { ready.wait(); };
  Tensors tensors = on_device(model);
  const std::weak_ptr<void> source = tensors.begin()->second.memory.owner;
  const Save pending = save_async(std::exchange(tensors, {}), path, saving());
  pending.wait_staged();
  EXPECT_TRUE(source.expired());
  EXPECT_FALSE(pending.done() || fs::exists(path));
  may_write.set_value();
  EXPECT_EQ(pending.result().bytes, 400'000U);
  expect_saved(path, model);
}

TEST_P(Saving, AFailureKeepsTheOldFileAndIsThrownOnceByTheNextSave) {
  const TestModel old = even_model(2, 2 * MiB);
  save(on_device(old), path, saving());
  const Tensors tensors = on_device(even_model(3, 2 * MiB));
  faults.uncached_errno = ENOSPC;
  EXPECT_TRUE(fails([&] { save(tensors, path, saving()); }, ErrorKind::storage, "No space left"));
  const Save seen = save_async(tensors, path, saving());
  EXPECT_TRUE(
      fails([&] { seen.result(); }, ErrorKind::storage, "model.safetensors: the save failed"));
  save_async(tensors, path, saving());
  EXPECT_TRUE(
      fails([&] { save_async(tensors, path, saving()); }, ErrorKind::storage, "earlier one"));
  faults.uncached_errno = 0;
  EXPECT_THAT(names_in(folder.path()), ElementsAre("model.safetensors"));
  expect_saved(path, old);
  EXPECT_EQ(save(tensors, path, saving()).bytes, 6 * MiB);
}

TEST_P(Saving, ThrowingFromProgressCancelsWhatBlocks) {
  struct Stop {};
  settings.snapshot_host_budget = 0;
  faults.before_write = [](auto&, Extent) {
    std::this_thread::sleep_for(std::chrono::milliseconds(40));
  };
  const Tensors tensors = on_device(even_model(2, 8 * MiB));
  SaveOptions stopped = saving(Route::cached);
  stopped.progress = [](std::uint64_t, std::uint64_t) { throw Stop(); };
  EXPECT_THROW(save(tensors, path, stopped), Stop);
  EXPECT_THROW(save_async(tensors, path, stopped), Stop);
  EXPECT_THAT(names_in(folder.path()), IsEmpty());
  EXPECT_EQ(save({}, path, saving()).bytes, 0U);
}

TEST_P(Saving, RefusesWhatNoFileCouldHold) {
  const Tensor tensor{DType::u8, {4}, upload("abcd")};
  const auto refuses = [&](const Tensors& tensors, std::string_view text) {
    return fails([&] { save_async(tensors, path, saving()); }, ErrorKind::argument, text);
  };
  EXPECT_TRUE(refuses({{"\xff", tensor}}, "UTF-8"));
  EXPECT_TRUE(refuses({{"__metadata__", tensor}}, "cannot be named"));
  EXPECT_TRUE(refuses({{"t", {DType::u8, {5}, tensor.memory}}}, "does not fit"));
  EXPECT_TRUE(refuses({{"t", {DType::f4, {3}, tensor.memory}}}, "byte boundary"));
  EXPECT_THAT(names_in(folder.path()), IsEmpty());
}

TEST_P(Saving, CheckpointsPassOverDamageAndTouchNoTargetForIt) {
  const Checkpoints run(folder.path(), {.keep = 2});
  const TestModel model = even_model(3, 200'000);
  const Tensors targets = on_device({random_tensor(random, model[1].info)});
  const Region& target = targets.begin()->second.memory;
  const Bytes before = download(target);
  EXPECT_FALSE(run.restore(targets, std::nullopt, options()));
  for (const std::uint64_t step : {1U, 2U, 10U}) {
    SaveOptions described = saving();
    described.metadata = {{"step", std::to_string(step)}};
    run.save(step, on_device(model), described).result();
  }
  EXPECT_THAT(run.steps(), ElementsAre(2, 10));
  const fs::path shard = run.folder_of(10) / names_in(run.folder_of(10)).back();
  Bytes damaged = read_file(shard);
  damaged.back() ^= 1;
  folder.write(shard, damaged);
  EXPECT_TRUE(
      fails([&] { run.restore(targets, 10, options()); }, ErrorKind::checksum, "is damaged"));
  EXPECT_TRUE(fails([&] { run.restore({{"other", targets.begin()->second}}, 2, options()); },
                    ErrorKind::mismatch, "lacks 'other'"));
  EXPECT_TRUE(same_values(download(target), before));

  const auto restored = run.restore(targets, std::nullopt, options());
  EXPECT_EQ(restored->step, 2U);
  EXPECT_EQ(restored->metadata.at("step"), "2");
  EXPECT_THAT(codes(restored->report.fallbacks), testing::Contains("damaged_step"));
  EXPECT_TRUE(same_values(download(target), model[1].bytes));
}

TEST_P(Saving, AMirrorKeepsTheSameStepsAndRestoresThem) {
  const CheckpointOptions kept{.keep_every = 3, .keep_best = 1, .mirror = folder.path() / "mirror"};
  const Checkpoints run(folder.path() / "run", kept);
  const TestModel model = even_model(1, 1000);
  for (std::uint64_t step = 1; step <= 5; ++step)
    run.save(step, on_device(model), saving(), step == 2 ? 0 : 1).result();
  const Checkpoints elsewhere(folder.path() / "elsewhere", kept);
  EXPECT_THAT(elsewhere.steps(), ElementsAre(2, 3, 5));
  EXPECT_TRUE(run.remove(5));
  EXPECT_FALSE(run.remove(5));
  const Tensors targets = on_device({random_tensor(random, model[0].info)});
  EXPECT_EQ(elsewhere.restore(targets, std::nullopt, options())->folder, elsewhere.folder_of(3));
  EXPECT_TRUE(same_values(download(targets.begin()->second.memory), model[0].bytes));
}

TEST_P(Saving, ARestoreAsksForItsStepToBeCachedAsHugePages) {
  std::atomic<std::uint64_t> asked = 0;
  faults.before_fill = [&](Extent extent) { asked += extent.size; };
  settings.pinned_budget = 16 * MiB;
  settings.chunk_size = MiB;
  const Checkpoints run(folder.path());
  const TestModel model = even_model(2, 4 * MiB);
  run.save(1, on_device(model), saving()).result();
  for (const auto& file : fs::directory_iterator(run.folder_of(1))) {
    if (!evict(file)) GTEST_SKIP() << "this file system cannot drop its cache";
  }
  const Tensors targets = on_device({random_tensor(random, model[1].info)});
  settings.page_cache = PageCacheMode::bypass;
  run.restore(targets, 1, options());
  EXPECT_EQ(asked, 0U);

  settings.page_cache = PageCacheMode::automatic;
  run.restore(targets, 1, options());
  EXPECT_EQ(asked, model[0].bytes.size() + model[1].bytes.size());
  EXPECT_TRUE(same_values(download(targets.begin()->second.memory), model[1].bytes));
}

INSTANTIATE_TEST_SUITE_P(On, Saving, testing::ValuesIn(every_hardware), hardware_name);

TEST(SavingDeathTest, ExitWaitsForASaveAndPrintsAFailure) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // The child runs this test again from its start, and must use its parent's folder.
  const Folder folder;
  setenv("TESTS_EXIT_FOLDER", folder.path().c_str(), 0);
  const fs::path path = fs::path(std::getenv("TESTS_EXIT_FOLDER")) / "saved";
  const auto save_and_exit = [&] {
    Bytes bytes(20 * MiB, 'x');
    const Tensor tensor{
        DType::u8, {bytes.size()}, {reinterpret_cast<std::byte*>(bytes.data()), bytes.size()}};
    save_async({{"t", tensor}}, path);
    save_async({}, path / "file");
    fs::remove(folder.path());
    std::exit(0);
  };
  EXPECT_EXIT(save_and_exit(), testing::ExitedWithCode(1), "file: the save failed");
  // The shared engine's threads would outlive this test, and later ones fork.
  EXPECT_EQ(verify(path, {.engine = Engine()}).bytes, 20 * MiB);
  unsetenv("TESTS_EXIT_FOLDER");
}

class SavingStreams : public Saving {};

TEST_P(SavingStreams, ASaveTakesWhatTheStreamLeaves) {
  const Tensors tensors = on_device(even_model(1, 300'000));
  SaveOptions ordered = saving();
  ordered.stream = scribble_later(tensors.begin()->second.memory);
  save(tensors, path, ordered);
  EXPECT_TRUE(read_file(path).ends_with(Bytes(300'000, '\xee')));
}

TEST_P(SavingStreams, ASnapshotQueuesBehindTheStreamAndTheCallReturns) {
  for (const std::uint64_t on_gpu : {0UL, MiB}) {
    settings.snapshot_gpu_budget = on_gpu;
    const Tensors tensors = on_device(even_model(1, 300'000));
    SaveOptions ordered = saving();
    save_async(tensors, path, ordered).result();  // making memory may wait for the GPU
    hold_stream();
    ordered.stream = scribble_later(tensors.begin()->second.memory);
    const Save pending = save_async(tensors, path, ordered);
    EXPECT_FALSE(pending.done());
    finish_scribbling();
    pending.result();
    EXPECT_TRUE(read_file(path).ends_with(Bytes(300'000, '\xee')));
  }
}

INSTANTIATE_TEST_SUITE_P(On, SavingStreams, testing::Values(Hardware::deferred, Hardware::gpu),
                         hardware_name);

class SnapshotMemory : public Saving {};

TEST_P(SnapshotMemory, IsReusedAndGivesWayWhenRefused) {
  settings.snapshot_gpu_budget = 4 * MiB;
  const TestModel model = even_model(4, 256 * KiB);
  const Tensors tensors = on_device(model);
  const SaveOptions one_engine = saving();
  for (int i = 0; i < 5; ++i) save_async(tensors, path, one_engine).result();
  EXPECT_EQ(deferred.usage().peak_allocated, 2 * MiB);

  deferred.set({.refuse_slots = true, .capacity = deferred.usage().allocated});
  const Report report = save_async(tensors, path, saving()).result();
  EXPECT_EQ(report.snapshot, (Places{{"streamed", MiB}}));
  EXPECT_THAT(codes(report.fallbacks),
              testing::IsSupersetOf({"no_gpu_snapshot", "pinning_refused"}));
  deferred.set({});
  expect_saved(path, model);
}

TEST_P(SnapshotMemory, IsWrittenStageByStageAndAFailedStageFailsTheSave) {
  settings.snapshot_host_budget = 64 * MiB;
  const TestModel model = even_model(61, 1'000'003);
  const Tensors tensors = on_device(model);
  const SaveOptions one_engine = saving();
  std::promise<void> has_written;
  std::once_flag once;
  faults.before_write = [&](auto&, Extent) {
    std::call_once(once, [&] { has_written.set_value(); });
  };
  deferred.set({.before_capture = [written = has_written.get_future().share()](std::uint64_t at) {
    if (at < 32 * MiB) return;
    EXPECT_EQ(written.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  }});
  EXPECT_FALSE(save_async(tensors, path, one_engine).result().snapshot.contains("streamed"));
  expect_saved(path, model);

  deferred.set({.before_capture = [](std::uint64_t at) {
    if (at >= 48 * MiB) fail(ErrorKind::device, "a pretended fault");
  }});
  const Save failing = save_async(on_device(even_model(60, 1'000'003)), path, one_engine);
  EXPECT_TRUE(fails([&] { failing.result(); }, ErrorKind::device, "pretended"));
  deferred.set({});
  expect_saved(path, model);
}

INSTANTIATE_TEST_SUITE_P(On, SnapshotMemory, testing::Values(Hardware::deferred), hardware_name);

}  // namespace
}  // namespace headrace::test
