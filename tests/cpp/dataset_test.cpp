// Datasets on every device: the bytes, the ring's reuse, and failures in mid-epoch.
#include <fmt/format.h>

#include <cstring>
#include <future>
#include <numeric>
#include <set>
#include <thread>

#include "dataset/prefetcher.hpp"
#include "node/system.hpp"
#include "rig.hpp"
#include "util/arithmetic.hpp"

namespace headrace::test {
namespace {

using Records = std::vector<Bytes>;

// An allocator that frees nothing until it is destroyed, like a framework's caching pool.
class Pool final : public Allocator {
 public:
  explicit Pool(std::unique_ptr<device::Device> device) : device_(std::move(device)) {}

  std::vector<Region> allocate(std::span<const TensorInfo> tensors) override {
    std::vector<Region> regions;
    for (const TensorInfo& tensor : tensors) {
      const bool is_prepared = next.size == tensor.bytes();
      regions.push_back(is_prepared ? std::exchange(next, {}) : device_->allocate(tensor.bytes()));
      held_.push_back(regions.back());
    }
    return regions;
  }

  Region next;  ///< For the next tensor of its size.

 private:
  std::unique_ptr<device::Device> device_;
  std::vector<Region> held_;
};

class Datasets : public Rig {
 protected:
  DatasetOptions raw_options(std::uint64_t record, std::uint64_t overlap = 0) {
    return {.device = device_id(),
            .cut = RecordCut{{record}, DType::u8, 0, overlap},
            .engine = options().engine,
            .allocator = pool};
  }

  /// Writes one shard for each count of records, and returns all the records.
  Records write(const std::vector<std::uint64_t>& counts, std::uint64_t record,
                std::uint64_t overlap = 0) {
    Records all;
    paths.clear();
    for (const std::uint64_t count : counts) {
      const std::uint64_t step = record - overlap;
      const Bytes bytes = random_bytes(random, count == 0 ? 0 : count * step + overlap);
      paths.push_back(folder.write(fmt::format("{}.bin", files++), bytes));
      for (std::uint64_t i = 0; i < count; ++i) all.push_back(bytes.substr(i * step, record));
    }
    return all;
  }

  /// Downloads the batches only after the last one, so that the device can lag as far as it may.
  Records take(Dataset& data, std::size_t max_batches = SIZE_MAX, Stream stream = nullptr) {
    std::vector<Tensor> batches;
    while (batches.size() < max_batches) {
      const auto batch = data.next(stream);
      if (batch.empty()) break;
      batches.push_back(batch[0]);
    }
    data.stop();
    Records records;
    for (const Tensor& batch : batches) {
      const Bytes bytes = download(batch.memory);
      const std::size_t size = bytes.size() / batch.shape[0];
      for (std::size_t at = 0; at < bytes.size(); at += size)
        records.push_back(bytes.substr(at, size));
    }
    return records;
  }

  static Records sorted(Records records) {
    std::ranges::sort(records);
    return records;
  }

  void SetUp() override {
    Rig::SetUp();
    if (!IsSkipped()) pool = std::make_shared<Pool>(open_device(MiB));
  }

  std::shared_ptr<Pool> pool;
  std::vector<fs::path> paths;
  unsigned files = 0;
};

TEST_P(Datasets, ASmallRingDeliversWhatTheHostDoesWithALargeOne) {
  for (int round = 0; round < 16; ++round) {
    const std::uint64_t record = pick(random, 2, round % 2 == 0 ? 40 : 5000)
                                 << pick(random, 0, 4) / 2 * 2;
    const std::uint64_t overlap = round % 3 == 0 ? pick(random, 1, record - 1) : 0;
    const Records all = write({pick(random, 0, 150), 0, 1, pick(random, 40, 90)}, record, overlap);
    const std::uint64_t batch = pick(random, 1, 12);
    const std::uint64_t window = pick(random, 1, 20);
    DatasetOptions small = raw_options(record, overlap);
    small.shuffle = round % 4 != 0;
    small.shuffle_window_bytes = window * record;
    DatasetOptions large = small;
    large.device = DeviceId();
    large.allocator = nullptr;
    small.memory_budget = (batch + 2 * window) * record;
    small.require = every_route.at(pick(random, 0, 2));
    SCOPED_TRACE(fmt::format("round {}", round));

    Dataset data(paths, batch, small);
    const Records got = take(data);
    EXPECT_TRUE(sorted(got) == sorted(all));
    EXPECT_EQ(got == all, !small.shuffle);
    const auto whole = Dataset(paths, all.size(), large).next();
    const Region& memory = whole.at(0).memory;
    EXPECT_TRUE(same_values(std::accumulate(got.begin(), got.end(), Bytes()),
                            {reinterpret_cast<char*>(memory.data), memory.size}));
  }
}

TEST_P(Datasets, OverlappingRecordsComeFromManyRunsAtOnce) {
  const Records all = write({3000, 2500}, 9, 1);
  DatasetOptions options = raw_options(9, 1);
  options.shuffle = true;
  options.shuffle_block_bytes = 9 * 5UL;
  options.shuffle_window_bytes = 9 * 2000UL;
  Dataset data(paths, 700, options);
  EXPECT_TRUE(sorted(take(data)) == sorted(all));
}

TEST_P(Datasets, AFinishedPassAdvancesTheEpoch) {
  const Records all = write({100}, 16);
  DatasetOptions options = raw_options(16);
  options.shuffle = true;
  Dataset data(paths, 10, options);
  const Records begun = take(data, 3);
  const Records first = take(data);
  EXPECT_TRUE(std::equal(begun.begin(), begun.end(), first.begin()));
  EXPECT_EQ(data.state_dict().at("epoch"), 1U);
  const Records second = take(data, 10);  // the last batch, but not the end
  const Records third = take(data);
  EXPECT_TRUE(first != second && second != third && sorted(third) == sorted(all));
  data.set_epoch(1);
  EXPECT_TRUE(take(data) == second);
}

TEST_P(Datasets, ElementsAreWidenedAndNormalized) {
  const Records all = write({5}, 3 * 700UL);
  DatasetOptions options = raw_options(1);
  options.cut->shape = {3, 700};
  options.conversion = {DType::f32, {1, 2, 3}, {0.5F, 3, 7}};
  Dataset floats(paths, 2, options);
  options.conversion = {DType::i64};
  Dataset integers(paths, 2, options);
  const Records normalized = take(floats);
  const Records widened = take(integers);
  for (std::size_t record = 0; record < all.size(); ++record) {
    for (std::size_t i = 0; i < all[record].size(); ++i) {
      const auto stored = static_cast<unsigned char>(all[record][i]);
      float value = 0;
      std::int64_t wide = 0;
      std::memcpy(&value, &normalized.at(record).at(i * sizeof value), sizeof value);
      std::memcpy(&wide, &widened.at(record).at(i * sizeof wide), sizeof wide);
      const std::size_t channel = i / 700;
      ASSERT_EQ(value, (static_cast<float>(stored) - static_cast<float>(channel + 1)) /
                           (std::array{0.5F, 3.0F, 7.0F}.at(channel)));
      ASSERT_EQ(wide, stored);
    }
  }
}

TEST_P(Datasets, AFailedReadIsThrownInItsPlaceAndCanBeTriedAgain) {
  const Records all = write({400}, 1000);
  std::atomic<bool> is_broken = false;
  faults.before_read = [&](const storage::StoreTraits&, Extent extent, bool) {
    if (is_broken && extent.end() > 300'000) throw Error(ErrorKind::storage, "a bad sector", EIO);
  };
  DatasetOptions options = raw_options(1000);
  options.memory_budget = 40'000;
  Dataset data(paths, 10, options);
  is_broken = true;
  const auto run = [&] {
    while (!data.next().empty()) {
    }
  };
  EXPECT_TRUE(fails(run, ErrorKind::storage, "a bad sector"));
  EXPECT_TRUE(fails(run, ErrorKind::storage, "a bad sector"));
  const DatasetState state = data.state_dict();
  const auto reached = static_cast<std::ptrdiff_t>(state.at("position"));
  EXPECT_GE(reached, 280);
  EXPECT_LE(reached, 300);
  is_broken = false;
  data.load_state_dict(state);
  EXPECT_TRUE(take(data) == Records(all.begin() + reached, all.end()));
}

TEST_P(Datasets, ShardsAreCachedAheadOnlyWhereThisNodeWantsAllOfThem) {
  if (GetParam() == Hardware::deferred)
    GTEST_SKIP() << "its subslots are too short to fill the cache";
  const Records all = write({1000}, 4096);
  std::atomic<std::uint64_t> asked = 0;
  faults.before_fill = [&](Extent extent) { asked += extent.size; };
  settings.pinned_budget = 16 * MiB;
  settings.chunk_size = MiB;
  settings.page_cache = PageCacheMode::automatic;
  const auto asked_for = [&](std::optional<Route> require, std::uint64_t world_size) {
    evict(paths[0]);
    DatasetOptions options = raw_options(4096);
    options.require = require;
    options.rank = 0;
    options.world_size = world_size;
    Dataset data(paths, 100, options);
    const Records taken = take(data);
    EXPECT_TRUE(world_size == 1 ? taken == all : taken.size() == all.size() / world_size);
    return asked.exchange(0);
  };
  EXPECT_EQ(asked_for(std::nullopt, 1), 0U);
  EXPECT_GT(asked_for(Route::cached, 1), 3 * MiB);
  EXPECT_EQ(asked_for(Route::cached, 2), 0U);

  Dataset held_up(paths, 100, raw_options(4096));
  faults.before_read = [](const storage::StoreTraits&, Extent, bool) {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
  };
  EXPECT_TRUE(take(held_up) == all);
  ASSERT_EQ(held_up.report().limit, "storage");
  EXPECT_EQ(asked, 0U);
  EXPECT_TRUE(take(held_up) == all);
  EXPECT_GT(asked, 3 * MiB);
}

TEST_P(Datasets, ShardsThatWouldNotStayInMemoryAreNotCachedAhead) {
  paths = {folder.write("sparse.bin", Bytes())};
  fs::resize_file(paths[0], align_up(node::available_host_memory(), MiB));
  std::atomic<std::uint64_t> asked = 0;
  faults.before_fill = [&](Extent extent) { asked += extent.size; };
  settings.pinned_budget = 16 * MiB;
  settings.chunk_size = MiB;
  DatasetOptions options = raw_options(4096);
  options.require = Route::cached;
  options.memory_budget = 16 * MiB;
  Dataset data(paths, 100, options);
  EXPECT_TRUE(take(data, 3) == Records(300, Bytes(4096, '\0')));
  EXPECT_EQ(asked, 0U);
}

TEST_P(Datasets, AStalledConsumerHoldsNothingThatASaveNeeds) {
  const Records all = write({2000}, 4096);
  DatasetOptions options = raw_options(4096);
  options.memory_budget = 4 * MiB;
  Dataset data(paths, 8, options);
  ASSERT_EQ(data.next().size(), 1U);
  const TestModel model = even_model(4, MiB);
  save(on_device(model), folder.path() / "saved", {.engine = options.engine});
  expect_model(load(folder.path() / "saved", {.device = device_id(), .engine = options.engine}),
               model);
  EXPECT_LE(data.report().bytes, 4 * MiB + 8 * 4096UL);
  EXPECT_TRUE(take(data) == Records(all.begin() + 8, all.end()));
}

TEST_P(Datasets, AnotherThreadMayQueryAndStopIt) {
  write({100}, 4096);
  std::promise<void> released;
  faults.before_read = [free = released.get_future().share()](const storage::StoreTraits&,
                                                              Extent extent, bool) {
    if (extent.size > 4096) free.wait();
  };
  DatasetOptions options = raw_options(4096);
  std::promise<void> waiting;
  options.poll = [&, maker = std::this_thread::get_id(), polls = 0]() mutable {
    if (std::this_thread::get_id() != maker && polls++ == 0) waiting.set_value();
  };
  Dataset data(paths, 10, options);
  auto consumer = std::async(std::launch::async, [&] {
    return fails([&] { data.next(); }, ErrorKind::storage, "was stopped");
  });
  waiting.get_future().wait();
  EXPECT_EQ(data.state_dict().at("position"), 0U);
  EXPECT_GT(data.report().io_seconds, 0);
  auto stopper = std::async(std::launch::async, [&] { data.stop(); });
  EXPECT_TRUE(consumer.get());
  released.set_value();
  stopper.get();
}

INSTANTIATE_TEST_SUITE_P(On, Datasets, testing::ValuesIn(every_hardware), hardware_name);

class DatasetStreams : public Datasets {};

TEST_P(DatasetStreams, TheRingWaitsForWorkThatStillUsesItsMemory) {
  const Records all = write({50}, 1000);
  pool->next = upload(Bytes(50'000, 'x'));
  auto* const stream = scribble_later(pool->next);
  Dataset data(paths, 7, raw_options(1000));
  EXPECT_TRUE(take(data, SIZE_MAX, stream) == all);
}

TEST_P(DatasetStreams, BatchesFollowTheStreamAndTheRingIsNotReusedMeanwhile) {
  const Records all = write({200}, 1000);
  DatasetOptions options = raw_options(1000);
  options.memory_budget = 40'000;
  Dataset data(paths, 10, options);
  data.next();
  pool->next = upload(Bytes(10'000, 'x'));
  auto* const stream = scribble_later(pool->next);
  EXPECT_TRUE(take(data, SIZE_MAX, stream) == Records(all.begin() + 10, all.end()));
}

TEST_P(DatasetStreams, WithNoAllocatorABatchIsFilledAtOnce) {
  const Records all = write({3}, 1000);
  DatasetOptions options = raw_options(1000);
  options.allocator = nullptr;
  Dataset data(paths, 1, options);
  for (const Bytes& record : all) EXPECT_TRUE(download(data.next().at(0).memory) == record);
}

INSTANTIATE_TEST_SUITE_P(On, DatasetStreams, testing::Values(Hardware::deferred, Hardware::gpu),
                         hardware_name);

class DatasetMemory : public Datasets {};

TEST_P(DatasetMemory, IsSharedBySomeBatchesThatAllKeepTheirBytes) {
  const Records all = write({403}, 1000);
  DatasetOptions options = raw_options(1000);
  options.allocator = nullptr;
  Dataset data(paths, 10, options);
  std::vector<Tensor> batches;
  for (auto batch = data.next(); !batch.empty(); batch = data.next()) batches.push_back(batch[0]);
  Bytes got;
  std::set<void*> allocations;
  for (const Tensor& batch : batches) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(batch.memory.data) % 16, 0U);
    allocations.insert(batch.memory.owner.get());
    got += download(batch.memory);
  }
  EXPECT_TRUE(got == std::accumulate(all.begin(), all.end(), Bytes()));
  EXPECT_EQ(allocations.size(), 4U);
  batches.clear();
  EXPECT_EQ(deferred.usage().allocated, 0U);
}

TEST_P(DatasetMemory, GrowsWithTheDrivesOfAnEpochInOrder) {
  write({1, 1, 1, 1, 1}, MiB);
  for (const fs::path& shard : paths) fs::resize_file(shard, 200 * MiB);
  faults.drive = [](const fs::path& file) { return fs::hash_value(file); };
  DatasetOptions options = raw_options(MiB);
  options.allocator = nullptr;
  Dataset data(paths, 1, options);
  data.next();
  EXPECT_EQ(deferred.usage().allocated / (100 * MiB), 8U);
}

TEST_P(DatasetMemory, IsTheBudgetAndIsGivenBack) {
  write({3000}, 1000);
  DatasetOptions options = raw_options(1000);
  options.allocator = nullptr;
  options.memory_budget = 100'000;
  Dataset data(paths, 10, options);
  for (int batch = 0; batch < 100; ++batch) data.next();
  EXPECT_EQ(deferred.usage().peak_allocated, 110'000U);
  data.stop();
  EXPECT_EQ(deferred.usage().allocated, 0U);
  EXPECT_EQ(deferred.usage().unfinished, 0U);
  deferred.set({.capacity = 50'000});
  EXPECT_TRUE(fails([&] { data.next(); }, ErrorKind::out_of_memory, "lower memory_budget"));
}

INSTANTIATE_TEST_SUITE_P(On, DatasetMemory, testing::Values(Hardware::deferred), hardware_name);

TEST(ReadAheadPolicy, GrowsWithLatencyUpToItsLimit) {
  dataset::ReadAheadPolicy ahead(100, 1000, MiB);
  ahead.observe({.was_early = false, .is_needed = true});
  ahead.observe({.was_early = true, .consumed = 50});
  EXPECT_EQ(std::pair(ahead.depth(), ahead.read()), std::pair(100UL, 25UL));
  ahead.observe({.was_early = true, .consumed = 51});
  EXPECT_EQ(std::pair(ahead.depth(), ahead.read()), std::pair(200UL, 32UL));
  for (int late = 0; late < 3; ++late) ahead.observe({.was_early = true, .is_needed = true});
  EXPECT_EQ(ahead.depth(), 1000U);
}

}  // namespace
}  // namespace headrace::test
