// Reading tmpfs by copies from a mapping.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <fstream>
#include <future>
#include <thread>

#include "storage/local/mapped_copier.hpp"
#include "test_model.hpp"
#include "util/arithmetic.hpp"

namespace headrace::test {
namespace {

class MappedCopies : public testing::Test {
 protected:
  static constexpr std::uint64_t size = 40 * MiB + 123;

  bool copies(std::uint64_t offset, std::uint64_t length) {
    Bytes bytes(length, '\0');
    if (!copier.copy(offset, std::as_writable_bytes(std::span(bytes)))) return false;
    EXPECT_TRUE(same_values(bytes, content.substr(offset, length)));
    return true;
  }

  std::uint64_t mapped_bytes() const {
    std::ifstream maps("/proc/self/smaps");
    std::string word;
    while (maps >> word && word != path.string()) {
    }
    while (maps >> word && word != "Rss:") {
    }
    std::uint64_t kibibytes = 0;
    maps >> kibibytes;
    return kibibytes * KiB;
  }

  Random random{5};
  const Folder folder{"/dev/shm"};
  const Bytes content = random_bytes(random, size);
  const fs::path path = folder.write("file", content);
  const Descriptor file{::open(path.c_str(), O_RDWR | O_CLOEXEC)};
  storage::local::MappedCopier copier{file.get(), size};
};

TEST_F(MappedCopies, GiveAnyRangeToManyThreads) {
  const auto copy_some = [this](std::uint64_t seed) {
    Random own(seed);
    for (int i = 0; i < 30; ++i) {
      const std::uint64_t offset = pick(own, 0, size - 1);
      EXPECT_TRUE(copies(offset, pick(own, 1, std::min(2 * MiB, size - offset))));
    }
  };
  std::vector<std::jthread> threads(4);
  for (auto& thread : threads) thread = std::jthread(copy_some, random());
  EXPECT_TRUE(copies(0, size));
}

TEST_F(MappedCopies, LeaveLittleMapped) {
  for (std::uint64_t offset = 0; offset + MiB < size; offset += MiB)
    ASSERT_TRUE(copies(offset, MiB));
  EXPECT_GT(mapped_bytes(), 0);
  EXPECT_LT(mapped_bytes(), 20 * MiB);
  for (std::uint64_t offset = 0; offset < 16 * MiB; offset += 256 * KiB)
    ASSERT_TRUE(copies(offset, 10) && copies(offset + 20 * MiB, 10));
  EXPECT_LT(mapped_bytes(), 5 * MiB);  // which allows for huge pages
}

TEST_F(MappedCopies, DoNotLockTheFileAfterMlockall) {
  if (::mlockall(MCL_FUTURE) != 0 || !Mapping(2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS)) {
    ::munlockall();
    GTEST_SKIP() << "this process may not lock so much";
  }
  EXPECT_TRUE(copies(0, MiB));
  const std::uint64_t mapped = mapped_bytes();
  ::munlockall();
  EXPECT_LT(mapped, 5 * MiB);
}

TEST_F(MappedCopies, LeaveWhatWasAddedToPread) {
  std::ofstream(path, std::ios::app) << Bytes(MiB, 'x');
  EXPECT_FALSE(copies(size - 10, MiB));
  EXPECT_TRUE(copies(size - 10, 10));
}

TEST_F(MappedCopies, FillNoHole) {
  ASSERT_EQ(::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 8 * MiB), 0);
  EXPECT_FALSE(copies(0, 8 * MiB));
  struct stat status{};
  ASSERT_EQ(::fstat(file.get(), &status), 0);
  EXPECT_LT(status.st_blocks * 512, size - 5 * MiB);
}

TEST_F(MappedCopies, GiveNoWrongByteOfAFileThatIsCutShortMeanwhile) {
  // Most cuts fall within the last page, whose rest the kernel then copies as zeros.
  for (std::uint64_t end = size; end > size - 20 * KiB; end -= KiB) {
    std::atomic<int> rounds = 0;
    auto copying = std::async(std::launch::async, [&] {
      for (bool goes_on = true; goes_on; rounds.notify_one()) {
        goes_on = copies(end - 2 * MiB, 2 * MiB);
        ++rounds;
      }
    });
    rounds.wait(0);  // the cut then meets the second copy, or a later one
    fs::resize_file(path, end - KiB);
    copying.get();
    EXPECT_GT(rounds, 1);
  }
  EXPECT_EQ(copier.refusal(), 0);
  EXPECT_TRUE(copies(0, MiB));
}

}  // namespace
}  // namespace headrace::test
