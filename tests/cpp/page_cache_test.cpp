// How a load's choice between filling and bypassing the page cache follows the drive's speed.
#include "engine/cache_policy.hpp"
#include "test_model.hpp"
#include "util/error.hpp"

namespace headrace::test {
namespace {

// A cold file on a drive whose reads end at once, or else fail.
// NOLINTNEXTLINE(misc-multiple-inheritance): a store implements its own capabilities
class InstantDrive final : public storage::Store, public storage::PageCache {
 public:
  const storage::StoreTraits& traits() const override { return traits_; }
  storage::PageCache* page_cache() override { return this; }
  bool is_cached(Extent /*extent*/) override { return false; }
  std::optional<Reason> bypass_refusal() override { return std::nullopt; }
  void bypass(const storage::Access& access) override {
    samples.push_back(access.offset + access.needed);
    if (is_broken) fail(ErrorKind::storage, "no answer");
  }

  bool is_broken = false;
  std::vector<std::uint64_t> samples;  // where each ended

 private:
  const storage::StoreTraits traits_{.size = 256 * MiB + 5};
};

class CachePolicy : public testing::Test {
 protected:
  // Asks about the file's last 64 MiB, as one transfer of the job.
  engine::CacheFill ask(std::uint64_t expected_bytes, bool is_reread = false) {
    const engine::TransferConfig config{.fills_cache = is_reread,
                                        .cache_footprint = [] { return MiB; },
                                        .expected_bytes = expected_bytes};
    const engine::Sizing sizing;
    engine::CachePolicy policy(sizing, config, job);
    const device::Piece piece{.origin = 192 * MiB, .count = 64 * MiB};
    policy.admit(drive);
    policy.begin({&piece, 1});
    return policy.for_cold(drive, {255 * MiB, MiB});
  }
  std::string last_code() const { return job.report().page_cache.back().code; }

  InstantDrive drive;
  engine::ReportBuilder job;
};

TEST_F(CachePolicy, AFastDriveIsBypassedOnceTheJobIsLarge) {
  EXPECT_EQ(ask(64 * MiB), engine::CacheFill::huge_pages);
  EXPECT_TRUE(drive.samples.empty());
  job.count(Route::cached, 64 * MiB, 64 * MiB);
  for (int transfer = 0; transfer < 2; ++transfer)
    EXPECT_EQ(ask(64 * MiB), engine::CacheFill::none);
  EXPECT_EQ(last_code(), "bypass_fast_drive");
  EXPECT_EQ(drive.samples, std::vector{256 * MiB});
}

TEST_F(CachePolicy, ADriveThatIsNotShownToBeFastIsCached) {
  drive.is_broken = true;
  EXPECT_EQ(ask(256 * MiB), engine::CacheFill::huge_pages);
  EXPECT_EQ(last_code(), "fill_slow_drive");
}

TEST_F(CachePolicy, BytesThatTheJobReadsAgainAreCachedOnAnyDrive) {
  EXPECT_EQ(ask(256 * MiB, true), engine::CacheFill::huge_pages);
  EXPECT_TRUE(drive.samples.empty());
}

}  // namespace
}  // namespace headrace::test
