#include "plan.hpp"

#include "handles.hpp"
#include "test_model.hpp"

namespace headrace::test {
namespace {

const PlanLimits limits{128 * KiB, 512 * KiB, 4096};

// Planning never touches a target.
auto* const nowhere = reinterpret_cast<std::byte*>(MiB);  // NOLINT(performance-no-int-to-ptr)

Plan cached_plan(const std::vector<Piece>& pieces) {
  return make_plan(Direction::read, pieces, limits, [](Extent) { return Route::cached; });
}

std::vector<Piece> random_pieces(Random& random) {
  std::vector<Piece> pieces;
  std::uint64_t offset = pick(random, 0, 5000);
  for (std::size_t item = 0; item < 10; ++item) {
    const std::uint64_t columns = pick(random, 1, 1U << pick(random, 1, 17));
    const std::uint64_t pitch = 4 * columns + (random() % 2) * pick(random, 0, 400'000);
    const DType to = random() % 2 == 0 ? DType::f32 : DType::i32;
    append_box(
        pieces,
        {.origin = offset, .target = nowhere, .transform = {DType::f32, to, nullptr}, .item = item},
        {{pick(random, 1, 9), pitch, static_cast<std::int64_t>(4 * columns)}, {columns, 4, 4}});
    offset = pieces.back().end() + (random() % 2) * pick(random, 0, 40'000);
  }
  return pieces;
}

void expect_within_limits(const Chunk& chunk) {
  const std::uint64_t unit = chunk.route == Route::cached ? 1 : 4096;
  for (const Extent& extent : chunk.extents) EXPECT_EQ((extent.offset | extent.size) % unit, 0U);
  EXPECT_LE(chunk.size(), chunk.route == Route::mapped ? limits.window_size : limits.slot_size);
  for (const Piece& piece : chunk.pieces_in_slot().value_or(chunk.pieces)) {
    EXPECT_GE(piece.begin(), chunk.extents[0].offset);
    EXPECT_LE(piece.end(), chunk.extents[0].offset + chunk.size());
    EXPECT_TRUE(piece.transform.is_plain() || piece.end() - piece.begin() <= limits.slot_size);
  }
}

TEST(Plan, HoldsEveryElementOnceAndKeepsItsLimits) {
  Random random(1);
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    const std::vector<Piece> pieces = random_pieces(random);
    const auto choose = [&](Extent) {
      return std::array{Route::staged, Route::cached, Route::mapped, Route::direct}.at(random() %
                                                                                       4);
    };
    std::vector<std::uint64_t> planned(pieces.size());
    for (const Chunk& chunk : make_plan(Direction::read, pieces, limits, choose)) {
      expect_within_limits(chunk);
      for (const Piece& piece : chunk.pieces) {
        EXPECT_EQ(piece.first, planned[piece.item]);
        planned[piece.item] += piece.count;
      }
    }
    for (const Piece& piece : pieces) EXPECT_EQ(planned[piece.item], piece.count);
  }
}

TEST(Plan, BridgesOnlySmallGaps) {
  const auto after_gap = [](std::uint64_t gap) {
    return cached_plan({{.count = 10}, {.origin = 10 + gap, .count = 10}}).at(0).extents;
  };
  EXPECT_EQ(after_gap(max_gap).size(), 1U);
  EXPECT_EQ(after_gap(max_gap + 1).size(), 2U);
}

TEST(Plan, SkipsWhatLiesBetweenDistantRows) {
  std::vector<Piece> pieces;
  append_box(pieces, {}, {{5, MiB, 1000}, {1000, 1, 1}});
  const Plan plan = cached_plan(pieces);
  ASSERT_EQ(plan.size(), 1U);
  EXPECT_EQ(plan[0].extents.size(), 5U);
  EXPECT_EQ(plan[0].size(), 5000U);
}

}  // namespace
}  // namespace headrace::test
