// The engine when things go wrong, or have to happen at once.
#include <set>

#include "rig.hpp"

namespace headrace::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Key;

class Fault : public Rig {
 protected:
  void on_reaching_the_middle(const std::function<void()>& action) {
    faults.before_read = [action](const storage::StoreTraits& file, Extent extent, bool) {
      if (extent.offset <= file.size / 2 && file.size / 2 < extent.end()) action();
    };
  }

  const TestModel model = even_model(16, 300'000);
  const fs::path path = folder.write("model", serialise(model));
};

TEST_P(Fault, AnIoErrorIsRaisedAfterTheDrainAndTheEngineGoesOn) {
  LoadOptions chosen = options();
  for (const Route route : every_route) {
    chosen.require = route;
    on_reaching_the_middle([] { throw Error(ErrorKind::storage, "bad sector", EIO); });
    EXPECT_TRUE(fails([&] { load(path, chosen); }, ErrorKind::storage, "bad sector"));
    EXPECT_EQ(deferred.usage().unfinished, 0U);
    EXPECT_EQ(deferred.usage().allocated, 0U);
    faults.before_read = nullptr;
    expect_model(load(path, chosen), model);
  }
}

TEST_P(Fault, TheKernelsErrorNamesTheFileAndOffset) {
  faults.uncached_errno = EIO;
  EXPECT_TRUE(fails([&] { load(path, options(Route::staged)); }, ErrorKind::storage,
                    "model: cannot read at offset"));
}

TEST_P(Fault, TruncationInMidLoadIsAnErrorOnEveryRoute) {
  on_reaching_the_middle([&] { fs::resize_file(path, 100'000); });
  for (const Route route : every_route) {
    folder.write("model", serialise(model));
    EXPECT_TRUE(fails([&] { load(path, options(route)); }, ErrorKind::storage, "truncated"))
        << to_string(route);
  }
}

TEST_P(Fault, ARewriteInMidLoadIsAnError) {
  on_reaching_the_middle(
      [&] { fs::last_write_time(path, fs::file_time_type::clock::now() + std::chrono::hours(1)); });
  EXPECT_TRUE(fails([&] { load(path, options()); }, ErrorKind::storage, "changed while"));
}

TEST_P(Fault, ThrowingFromProgressStopsTheReads) {
  struct Stop {};
  std::atomic<int> reads = 0;
  faults.before_read = [&](auto&, Extent extent, bool) {
    if (extent.offset < 4096) return;
    ++reads;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  };
  LoadOptions chosen = options();
  chosen.progress = [](std::uint64_t, std::uint64_t) { throw Stop(); };
  EXPECT_THROW(load(path, chosen), Stop);
  EXPECT_LT(reads, 30);
  EXPECT_EQ(deferred.usage().unfinished, 0U);
}

TEST_P(Fault, AJobCanBeCancelledWhileALongHeaderIsRead) {
  struct Stop {};
  const fs::path many = folder.write("many", serialise(even_model(40'000, 0)));
  LoadOptions chosen = options();
  chosen.progress = [](std::uint64_t, std::uint64_t) { throw Stop(); };
  EXPECT_THROW(Reader(many, chosen), Stop);
}

TEST_P(Fault, ReadsThatRefuseODirectGoThroughTheCache) {
  faults.is_cached = [](Extent) { return false; };
  faults.uncached_errno = EINVAL;
  const Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.routes, ElementsAre(Key(Route::cached)));
  EXPECT_THAT(codes(loaded.report.fallbacks), Contains("o_direct_refused"));
  EXPECT_TRUE(fails([&] { load(path, options(Route::staged)); }, ErrorKind::route, "O_DIRECT"));
}

// Holds every read until reads of two kinds have been in progress at once.
class Rendezvous {
 public:
  void arrive(std::uint64_t kind) {
    std::unique_lock lock(mutex_);
    kinds_.insert(kind);
    arrived_.notify_all();
    timed_out_ = timed_out_ || !arrived_.wait_for(lock, std::chrono::seconds(20),
                                                  [&] { return kinds_.size() > 1; });
  }
  bool met() const { return kinds_.size() > 1 && !timed_out_; }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::set<std::uint64_t> kinds_;
  bool timed_out_ = false;
};

TEST_P(Fault, TheDriveAndTheCacheAreReadAtOnce) {
  for (const bool cached_first : {true, false}) {
    Rendezvous both;
    faults.is_cached = [&](Extent extent) { return (extent.offset < 2'400'000) == cached_first; };
    faults.before_read = [&](auto&, Extent extent, bool cached) {
      if (extent.end() > 4096) both.arrive(cached ? 1 : 0);
    };
    expect_model(load(path, options()), model);
    EXPECT_TRUE(both.met());
  }
}

TEST_P(Fault, TwoDrivesAreReadAtOnce) {
  const fs::path first = folder.write("1", serialise({model.begin(), model.begin() + 8}));
  const fs::path second = folder.write("2", serialise({model.begin() + 8, model.end()}));
  Rendezvous both;
  faults.drive = [&](const fs::path& file) { return file == first ? 1U : 2U; };
  faults.before_read = [&](const storage::StoreTraits& file, Extent, bool cached) {
    if (!cached) both.arrive(file.drive);
  };
  expect_model(load(std::vector{first, second}, options(Route::staged)), model);
  EXPECT_TRUE(both.met());
}

TEST_P(Fault, ThreadsAndDescriptorsStayFlatOverManyCycles) {
  const auto count = [](const char* of) {
    return std::distance(fs::directory_iterator(of), fs::directory_iterator());
  };
  const fs::path small = folder.write("small", serialise({model[0]}));
  const auto cycle = [&](std::size_t turn) { load(small, options(every_route.at(turn % 3))); };
  for (std::size_t turn = 0; turn < 3; ++turn) cycle(turn);
  const auto descriptors = count("/proc/self/fd");
  const auto threads = count("/proc/self/task");
  for (std::size_t turn = 0; turn < 100; ++turn) cycle(turn);
  EXPECT_EQ(count("/proc/self/fd"), descriptors);
  EXPECT_LE(count("/proc/self/task"),
            threads + 5);  // a joined thread may be listed a little longer
}

INSTANTIATE_TEST_SUITE_P(On, Fault, testing::ValuesIn(every_hardware), hardware_name);

class DeviceFault : public Fault {};

TEST_P(DeviceFault, AFailedCopyIsRaisedAfterTheDrain) {
  deferred.set({.failing_delivery = 9});
  const LoadOptions chosen = options();
  EXPECT_TRUE(fails([&] { load(path, chosen); }, ErrorKind::device, "GPU failed"));
  EXPECT_EQ(deferred.usage().unfinished, 0U);
  expect_model(load(path, chosen), model);
}

TEST_P(DeviceFault, RefusedPinningIsReportedAndSurvived) {
  deferred.set({.refuse_slots = true, .refuse_mappings = true});
  settings = {};
  cores = 1;
  const Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.routes, ElementsAre(Key(Route::cached)));
  EXPECT_THAT(codes(loaded.report.fallbacks),
              testing::IsSupersetOf({"mapping_refused", "pinning_refused"}));
}

INSTANTIATE_TEST_SUITE_P(On, DeviceFault, testing::Values(Hardware::deferred), hardware_name);

}  // namespace
}  // namespace headrace::test
