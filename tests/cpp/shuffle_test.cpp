// The order of a dataset is a pure function, so terabytes of it are checked without any data.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "dataset/order.hpp"

namespace headrace::test {
namespace {

constexpr std::uint64_t classes = 100;
constexpr std::uint64_t test_bytes = 1'500'000'000;

dataset::OrderConfig default_order(std::uint64_t bytes, std::uint64_t record_bytes,
                                   std::uint64_t world_size = 1,
                                   std::optional<std::uint64_t> block_bytes = std::nullopt) {
  dataset::OrderConfig config{.records = bytes / record_bytes,
                              .rank = world_size - 1,
                              .world_size = world_size,
                              .shuffle = dataset::Shuffle::stratified,
                              .window = dataset::default_window_bytes / record_bytes};
  config.block = dataset::block_records(config, record_bytes, false, block_bytes);
  return config;
}

// The mean over a few batches, in as many epochs, that end at position `end`. Each of `shards`
// equal shards is sorted by class.
double classes_in_batch(const dataset::OrderConfig& config, std::uint64_t batch, std::uint64_t end,
                        std::uint64_t shards = 1) {
  constexpr std::uint64_t epochs = 8;
  double total = 0;
  for (std::uint64_t epoch = 0; epoch < epochs; ++epoch) {
    const dataset::Order order(config, epoch);
    std::set<std::uint64_t> seen;
    for (std::uint64_t position = end - batch; position < end; ++position) {
      const std::uint64_t record = order.read_at(order.windows().source_of(position)).first;
      seen.insert(record * shards * classes / config.records % classes);
    }
    total += static_cast<double>(seen.size());
  }
  return total / epochs;
}

TEST(DefaultShuffle, MixesSortedClassesAsATruePermutationDoes) {
  for (const std::uint64_t bytes :
       {test_bytes / 30, test_bytes, 10 * test_bytes, 9000 * test_bytes}) {
    for (const std::uint64_t record_bytes : {16UL, 785UL, 4096UL, 20'000UL}) {
      for (const std::uint64_t world_size : {1UL, 2UL, 7UL, 64UL}) {
        const dataset::OrderConfig config = default_order(bytes, record_bytes, world_size);
        const std::uint64_t size = config.records / world_size;
        for (const std::uint64_t batch : {32UL, 256UL, 1024UL}) {
          if (2 * batch > size) continue;
          const double ideal = classes * (1 - std::pow(1 - 1.0 / classes, batch));
          for (const std::uint64_t end : {batch, size / 2, size}) {
            EXPECT_GT(classes_in_batch(config, batch, end), 0.93 * ideal)
                << fmt::format("{} bytes, records of {}, {} ranks, batches of {}, position {}",
                               bytes, record_bytes, world_size, batch, end);
          }
        }
      }
    }
  }
}

// A class that is absent from a whole window is forgotten, which is what costs accuracy.
TEST(DefaultShuffle, GivesEachWindowOfSmallRecordsAllOfManyClasses) {
  constexpr std::uint64_t many = 50'000;
  for (const auto& [bytes, world_size] : {std::pair(test_bytes, 1UL), {10 * test_bytes, 8UL}}) {
    const dataset::OrderConfig config = default_order(bytes, 64, world_size);
    const dataset::Order order(config, 3);
    for (std::uint64_t position = 0; position < order.size();) {
      std::vector<bool> seen(many);
      for (const std::uint64_t end = order.window_end(position + 1); position < end;) {
        const auto [first, count] = order.read_at(position);
        seen[first * many / config.records] = true;
        position += count;
      }
      ASSERT_EQ(std::ranges::count(seen, false), 0)
          << bytes << " bytes, " << world_size << " ranks";
    }
  }
}

TEST(DefaultShuffle, IsATruePermutationForRecordsOfOverHalfAPage) {
  for (const std::uint64_t bytes : {test_bytes, 9000 * test_bytes}) {
    for (const std::uint64_t record_bytes : {2049UL, 4096UL, 150'528UL})
      EXPECT_TRUE(dataset::Order(default_order(bytes, record_bytes), 0).is_scattered());
  }
}

TEST(DefaultShuffle, MixesLargeRecords) {
  for (const std::uint64_t record_bytes : {150'528UL, 3'000'000UL, 100'000'000UL})
    EXPECT_GT(classes_in_batch(default_order(900 * test_bytes, record_bytes), 256, 256), 88);
}

TEST(BlockShuffle, MixesAShortLastWindowAndShardsThatAreEachSorted) {
  dataset::OrderConfig config = default_order(test_bytes, 4096, 1, 222'000);
  config.records = 12 * config.window + 300;
  EXPECT_GT(classes_in_batch(config, 256, config.records), 88);
  // With a shard for each stratum, the blocks of equal strata would all be of one class.
  const std::uint64_t strata = (config.window - 1) / config.block + 1;
  for (const std::uint64_t end : {256UL, config.records})
    EXPECT_GT(classes_in_batch(config, 256, end, strata), 85);
}

TEST(DefaultShuffle, MixesBetterThanTheOrderOfVersion1States) {
  dataset::OrderConfig config = default_order(test_bytes, 4096);
  EXPECT_GT(classes_in_batch(config, 256, 256), 89);
  config.shuffle = dataset::Shuffle::random_blocks;
  config.block = config.records / 1024;
  config.window = 128'000'000 / 4096;
  EXPECT_LT(classes_in_batch(config, 256, 256), 65);
}

TEST(BlockShuffle, ReadsWholeBlocksAndGivesEachRecordToOneRank) {
  dataset::OrderConfig config = default_order(test_bytes, 4096, 3, 222'000);
  std::vector<unsigned> deliveries(config.records);
  std::uint64_t reads = 0;
  for (config.rank = 0; config.rank < config.world_size; ++config.rank) {
    const dataset::Order order(config, 5);
    for (std::uint64_t position = 0; position < order.size(); ++reads) {
      const auto [first, count] = order.read_at(position);
      for (std::uint64_t i = 0; i < count; ++i) ++deliveries.at(first + i);
      position += count;
    }
  }
  EXPECT_EQ(std::ranges::max(deliveries), 1U);
  EXPECT_EQ(std::reduce(deliveries.begin(), deliveries.end()), config.records / 3 * 3);
  EXPECT_GT(test_bytes / reads, 190'000U);
}

}  // namespace
}  // namespace headrace::test
