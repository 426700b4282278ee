// What every Store must do.
#include <future>

#include "faulty_store.hpp"
#include "file_store.hpp"
#include "test_model.hpp"

namespace headrace::test {
namespace {

class StoreConformance : public testing::TestWithParam<std::string> {
 protected:
  static constexpr std::uint64_t size = MiB + 123;

  StoreConformance() {
    faults_.short_reads = true;
    const auto cufile = std::make_shared<CuFileEngine>(Settings());
    store =
        GetParam() == "short_reads"
            ? open_faulty_store(path, faults_, Opening::snapshot, cufile)
            : open_file_store(
                  path, Opening::snapshot,
                  std::make_shared<SharedIoQueue>(Settings{.io_uring = GetParam() != "threads"}),
                  cufile);
  }

  Bytes read(std::uint64_t offset, std::uint64_t length) const {
    Bytes bytes(length, '\0');
    store->read(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  std::future<void> start_read(std::uint64_t offset, std::uint64_t length) const {
    auto done = std::make_shared<std::promise<void>>();
    store->start({Direction::read, offset, buffer_.bytes().subspan(offset, length),
                  std::min(length, size - offset)},
                 [done](const std::exception_ptr& error, Route) {
                   error ? done->set_exception(error) : done->set_value();
                 });
    return done->get_future();
  }

  Bytes landed() const { return {reinterpret_cast<const char*>(buffer_.bytes().data()), size}; }

  Random random{3};
  const Folder folder{GetParam() == "tmpfs" ? "/dev/shm" : "/var/tmp"};
  const Bytes content = random_bytes(random, size);
  const fs::path path = folder.write("file", content);
  StoreFaults faults_;
  const Mapping buffer_{2 * MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS};
  std::unique_ptr<Store> store;
};

TEST_P(StoreConformance, ReadsAnyRange) {
  EXPECT_EQ(store->traits().size, size);
  for (int i = 0; i < 20; ++i) {
    const std::uint64_t offset = pick(random, 0, size);
    const std::uint64_t length = pick(random, 0, size - offset);
    EXPECT_TRUE(same_values(read(offset, length), content.substr(offset, length)));
  }
}

TEST_P(StoreConformance, ReadsManyRangesPastTheCacheOrRefuses) {
  if (store->uncached_refusal()) {
    EXPECT_THROW(start_read(0, store->traits().alignment), Refusal);
    return;
  }
  const bool evicted = evict(path);
  const std::uint64_t unit = store->traits().alignment;
  const std::uint64_t large = align_up(size, unit) - 256 * KiB;
  std::vector<std::future<void>> reads;
  reads.push_back(start_read(large, 256 * KiB));
  for (std::uint64_t offset = 0; offset < large; offset += unit)
    reads.push_back(start_read(offset, unit));
  for (auto& done : reads) done.get();
  EXPECT_TRUE(same_values(landed(), content));
  EXPECT_TRUE(!evicted || cached_bytes(path) == 0);
}

TEST_P(StoreConformance, MapsItsBytes) {
  const Mapping window = store->map({page_size(), 3 * page_size()});
  EXPECT_EQ(std::memcmp(window.bytes().data(), &content[page_size()], 3 * page_size()), 0);
}

TEST_P(StoreConformance, KnowsWhatIsCached) {
  EXPECT_TRUE(store->is_cached({0, size}));
  const bool evicted = evict(path);
  EXPECT_EQ(store->is_cached({0, size}), !evicted);
}

TEST_P(StoreConformance, NamesATruncation) {
  store->check_unchanged();
  fs::resize_file(path, 5000);
  EXPECT_TRUE(fails([&] { read(0, size); }, ErrorKind::storage, "truncated"));
  EXPECT_TRUE(fails([&] { store->check_unchanged(); }, ErrorKind::storage, "truncated"));
  if (store->uncached_refusal()) return;
  const std::shared_future<void> done = start_read(0, MiB);
  EXPECT_TRUE(fails([&] { done.get(); }, ErrorKind::storage, "truncated"));
}

TEST_P(StoreConformance, NoticesARewrite) {
  fs::last_write_time(path, fs::last_write_time(path) + std::chrono::seconds(1));
  EXPECT_TRUE(fails([&] { store->check_unchanged(); }, ErrorKind::storage, "changed"));
}

TEST_P(StoreConformance, KeepsToTheFileThatItOpened) {
  fs::rename(folder.write("other", Bytes(size, 'x')), path);
  EXPECT_TRUE(same_values(read(0, size), content));
  store->check_unchanged();
  if (store->uncached_refusal()) return;
  start_read(0, align_up(size, store->traits().alignment)).get();
  EXPECT_TRUE(same_values(landed(), content));
}

INSTANTIATE_TEST_SUITE_P(For, StoreConformance,
                         testing::Values("uring", "threads", "tmpfs", "short_reads"),
                         [](const auto& kind) { return kind.param; });

}  // namespace
}  // namespace headrace::test
