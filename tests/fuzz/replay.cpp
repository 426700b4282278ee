// Runs each target on the files in its folder. It must accept all but those named "bad-*".
#include <gtest/gtest.h>

#include <filesystem>

#include "fuzz.hpp"
#include "node/system.hpp"

namespace headrace::fuzz {
namespace {

TEST(Fuzz, SeedsAndFindingsAreJudgedAsTheyAreNamed) {
  int count = 0;
  for (const auto& file : std::filesystem::recursive_directory_iterator(FUZZ_INPUTS)) {
    if (!file.is_regular_file()) continue;
    const std::filesystem::path& path = file.path();
    const bool is_good = !path.filename().string().starts_with("bad-");
    EXPECT_EQ(accepts(path.parent_path().filename().string(), read_small_file(path).value()),
              is_good)
        << path;
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace headrace::fuzz
