#include "engine/plan.hpp"

#include "test_model.hpp"
#include "util/handles.hpp"

namespace headrace::test {
namespace {

const engine::PlanLimits limits{
    .slot_size = 128 * KiB, .window_size = 512 * KiB, .alignment = 4096, .subslot_size = 32 * KiB};

// Planning never touches a target.
auto* const nowhere = reinterpret_cast<std::byte*>(MiB);  // NOLINT(performance-no-int-to-ptr)

engine::Plan cached_plan(const std::vector<device::Piece>& pieces) {
  return engine::make_plan(Direction::read, pieces, limits, [](Extent) { return Route::cached; });
}

std::vector<device::Piece> random_pieces(Random& random) {
  std::vector<device::Piece> pieces;
  std::uint64_t offset = pick(random, 0, 5000);
  for (std::size_t item = 0; item < 10; ++item) {
    const std::uint64_t columns = pick(random, 1, 1U << pick(random, 1, 17));
    const std::uint64_t pitch = 4 * columns + (random() % 2) * pick(random, 0, 400'000);
    const DType to = random() % 2 == 0 ? DType::f32 : DType::i32;
    device::append_box(
        pieces,
        {.origin = offset, .target = nowhere, .transform = {DType::f32, to, nullptr}, .item = item},
        {{pick(random, 1, 9), pitch, static_cast<std::int64_t>(4 * columns)}, {columns, 4, 4}});
    offset = pieces.back().end() + (random() % 2) * pick(random, 0, 40'000);
  }
  return pieces;
}

void expect_within_limits(const engine::Chunk& chunk) {
  const std::uint64_t unit = chunk.route == Route::cached ? 1 : 4096;
  for (const Extent& extent : chunk.extents) EXPECT_EQ((extent.offset | extent.size) % unit, 0U);
  EXPECT_LE(chunk.size(), chunk.route == Route::mapped ? limits.window_size : limits.slot_size);
  for (const device::Piece& piece : chunk.pieces_in_slot().value_or(chunk.pieces)) {
    EXPECT_GE(piece.begin(), chunk.extents[0].offset);
    EXPECT_LE(piece.end(), chunk.extents[0].offset + chunk.size());
    EXPECT_TRUE(piece.transform.is_plain() || piece.end() - piece.begin() <= limits.slot_size);
  }
}

TEST(Plan, HoldsEveryElementOnceAndKeepsItsLimits) {
  Random random(1);
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    const std::vector<device::Piece> pieces = random_pieces(random);
    const auto choose = [&](Extent) {
      return std::array{Route::staged, Route::cached, Route::mapped, Route::direct}.at(random() %
                                                                                       4);
    };
    std::vector<std::uint64_t> planned(pieces.size());
    for (const engine::Chunk& chunk : engine::make_plan(Direction::read, pieces, limits, choose)) {
      expect_within_limits(chunk);
      for (const device::Piece& piece : chunk.pieces) {
        EXPECT_EQ(piece.first, planned[piece.item]);
        planned[piece.item] += piece.count;
      }
    }
    for (const device::Piece& piece : pieces) EXPECT_EQ(planned[piece.item], piece.count);
  }
}

TEST(Plan, CutsLongCachedCopiesIntoSubslotsWithOneLookForEachSlot) {
  std::vector<std::uint64_t> looks;
  const engine::Plan plan =
      engine::make_plan(Direction::read, {{device::Piece{.target = nowhere, .count = 336 * KiB}}},
                        limits, [&](Extent ahead) {
                          looks.push_back(ahead.offset / KiB);
                          return ahead.offset == 128 * KiB ? Route::staged : Route::cached;
                        });
  std::vector<std::uint64_t> sizes;
  for (const engine::Chunk& chunk : plan) sizes.push_back(chunk.size() / KiB);
  EXPECT_THAT(sizes, testing::ElementsAre(32, 32, 32, 32, 128, 32, 32, 16));
  EXPECT_THAT(looks, testing::ElementsAre(0, 128, 256));
}

TEST(Plan, GivesAWholeSlotToWhatTakesAKernel) {
  std::vector<device::Piece> small;
  for (std::uint64_t at = 0; at < limits.slot_size; at += KiB)
    small.push_back({.origin = at, .target = nowhere, .count = KiB});
  EXPECT_EQ(cached_plan(small).size(), 1U);
  const device::Piece cast{.target = nowhere,
                           .transform = {DType::f32, DType::f16, nullptr},
                           .count = limits.slot_size / 4};
  EXPECT_EQ(cached_plan({cast}).size(), 1U);
}

TEST(Plan, GivesAWholeSlotToWhatWaitsForADrive) {
  engine::RouteChoice cold{Route::cached};
  cold.is_cold = true;
  const device::Piece piece{.target = nowhere, .count = 2 * limits.slot_size};
  EXPECT_EQ(
      engine::make_plan(Direction::read, {&piece, 1}, limits, [&](Extent) { return cold; }).size(),
      2U);
}

TEST(Plan, HandsOnGrowingGroupsOfChunksAndReturnsTheRest) {
  std::uint64_t end = 0;
  std::vector<std::uint64_t> sizes;
  const engine::TakePlan take = [&](const engine::Plan& stretch) {
    const std::uint64_t begin = end;
    for (const engine::Chunk& chunk : stretch) {
      ASSERT_EQ(chunk.extents[0].offset, end);
      end += chunk.size();
    }
    sizes.push_back((end - begin) / MiB);
  };
  const auto staged = [](Extent) { return Route::staged; };
  take(engine::make_plan(Direction::read, {{device::Piece{.count = 1024 * MiB}}}, limits, staged,
                         take));
  EXPECT_THAT(sizes, testing::ElementsAre(16, 16, 32, 64, 128, 256, 256, 256));
}

TEST(Plan, BridgesOnlySmallGaps) {
  const auto after_gap = [](std::uint64_t gap) {
    return cached_plan({{.count = 10}, {.origin = 10 + gap, .count = 10}}).at(0).extents;
  };
  EXPECT_EQ(after_gap(engine::max_gap).size(), 1U);
  EXPECT_EQ(after_gap(engine::max_gap + 1).size(), 2U);
}

TEST(Plan, SkipsWhatLiesBetweenDistantRows) {
  std::vector<device::Piece> pieces;
  device::append_box(pieces, {}, {{5, MiB, 1000}, {1000, 1, 1}});
  const engine::Plan plan = cached_plan(pieces);
  ASSERT_EQ(plan.size(), 1U);
  EXPECT_EQ(plan[0].extents.size(), 5U);
  EXPECT_EQ(plan[0].size(), 5000U);
}

}  // namespace
}  // namespace headrace::test
