// What every Store must do.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#include <cstring>
#include <fstream>
#include <future>

#include "faulty_store.hpp"
#include "node/settings.hpp"
#include "storage/backend.hpp"
#include "storage/local/page_cache.hpp"
#include "test_model.hpp"
#include "web_server.hpp"

namespace headrace::test {
namespace {

bool reads_huge_pages(const fs::path& path) {
  utsname system{};
  struct statfs mount{};
  std::string modes;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
  return ::uname(&system) == 0 && ::strverscmp(system.release, "5.18") >= 0 &&
         ::statfs(path.c_str(), &mount) == 0 && mount.f_type == EXT4_SUPER_MAGIC &&
         page_size() == 4 * KiB && !modes.empty() && !modes.ends_with("[never]");
}

std::uint64_t bytes_read_by_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return 512 * static_cast<std::uint64_t>(usage.ru_inblock);
}

class StoreConformance : public testing::TestWithParam<std::string> {
 protected:
  static constexpr std::uint64_t size = MiB + 123;

  StoreConformance() {
    faults_.short_reads = true;
    open();
  }

  void open() {
    const storage::OpenFile open_faulty = [this](const fs::path& file, storage::Opening opening) {
      return open_faulty_store(file, faults_, opening,
                               std::make_shared<storage::cufile::CuFileEngine>(node::Settings()));
    };
    const auto storage =
        storage::make_storage({.io_uring = GetParam() != "threads"},
                              GetParam() == "short_reads" ? open_faulty : storage::OpenFile());
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const auto lowest_free = static_cast<rlim_t>(Descriptor(::dup(1)).get());
    // One for the file, and two for the pipe without which UBSan calls every vptr invalid.
    const rlimit scarce{lowest_free + 3, limit.rlim_max};
    if (GetParam() == "few_descriptors") setrlimit(RLIMIT_NOFILE, &scarce);
    store = storage->open(storage::Location::local(path), storage::Opening::immutable);
    setrlimit(RLIMIT_NOFILE, &limit);
    store->current_size();  // opens one that is closed between uses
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

  Bytes buffer_content() const {
    return {reinterpret_cast<const char*>(buffer_.bytes().data()), size};
  }

  Random random{3};
  const Folder folder{GetParam() == "tmpfs" ? "/dev/shm" : "/var/tmp"};
  const Bytes content = random_bytes(random, size);
  const fs::path path = folder.write("file", content);
  StoreFaults faults_;
  const Mapping buffer_{2 * MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS};
  std::unique_ptr<storage::Store> store;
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
    EXPECT_THROW(start_read(0, store->traits().alignment), RouteUnavailable);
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
  EXPECT_TRUE(same_values(buffer_content(), content));
  EXPECT_TRUE(!evicted || cached_bytes(path) == 0);
}

TEST_P(StoreConformance, MapsItsBytes) {
  const Mapping window = store->page_cache()->map({page_size(), 3 * page_size()});
  EXPECT_EQ(std::memcmp(window.bytes().data(), &content[page_size()], 3 * page_size()), 0);
}

TEST_P(StoreConformance, KnowsWhatIsCached) {
  EXPECT_TRUE(store->page_cache()->is_cached({0, size}));
  const bool evicted = evict(path);
  EXPECT_EQ(store->page_cache()->is_cached({0, size}), !evicted);
}

TEST_P(StoreConformance, FillingTheCacheChangesNoByte) {
  evict(path);
  store->page_cache()->fill({MiB / 2, MiB});
  EXPECT_TRUE(same_values(read(0, size), content));
}

TEST_P(StoreConformance, FillsTheCacheWithTheBlocksThatAnExtentTouches) {
  const Bytes longer = random_bytes(random, 12 * MiB);
  store.reset();
  folder.write("file", longer);
  open();
  if (!evict(path) || !reads_huge_pages(path)) GTEST_SKIP() << "needs huge pages on ext4";
  // The kernel counts a read when it starts, so nothing has to be waited for.
  const std::uint64_t before = bytes_read_by_this_thread();
  const auto bytes_read = [&] { return bytes_read_by_this_thread() - before; };
  store->page_cache()->fill({3 * MiB, 2 * MiB});
  store->page_cache()->fill({9 * MiB, 100});
  EXPECT_EQ(bytes_read() / MiB, 6U);
  // Those were the right blocks if touching them takes nothing more from the drive. A read would
  // start the kernel's read-ahead, which MADV_RANDOM does not.
  const Descriptor file(::open(path.c_str(), O_RDONLY));
  for (const Extent blocks : {Extent{2 * MiB, 4 * MiB}, Extent{8 * MiB, 2 * MiB}}) {
    const Mapping view = storage::local::advised_view(file.get(), blocks, {MADV_RANDOM});
    EXPECT_EQ(std::memcmp(view.bytes().data(), &longer[blocks.offset], blocks.size), 0);
  }
  EXPECT_EQ(bytes_read() / MiB, 6U);
  EXPECT_EQ(cached_bytes(path), 6 * MiB);
}

TEST_P(StoreConformance, NamesATruncation) {
  store->check_unchanged();
  fs::resize_file(path, 5000);
  store->page_cache()->fill({0, 8 * MiB});
  EXPECT_TRUE(fails([&] { read(0, size); }, ErrorKind::storage, "truncated"));
  EXPECT_TRUE(fails([&] { store->check_unchanged(); }, ErrorKind::storage, "truncated"));
  if (store->uncached_refusal()) return;
  const std::shared_future<void> done = start_read(0, MiB);
  EXPECT_TRUE(fails([&] { done.get(); }, ErrorKind::storage, "truncated"));
}

TEST_P(StoreConformance, NoticesARewrite) {
  // libfuse 2 ignores a change of only one of the two times.
  const std::array<timespec, 2> times{timespec{.tv_sec = 1}, timespec{.tv_sec = 1}};
  ASSERT_EQ(::utimensat(AT_FDCWD, path.c_str(), times.data(), 0), 0);
  EXPECT_TRUE(fails([&] { store->check_unchanged(); }, ErrorKind::storage, "changed"));
}

TEST_P(StoreConformance, KeepsToTheFileThatItOpened) {
  fs::rename(folder.write("other", Bytes(size, 'x')), path);
  EXPECT_TRUE(same_values(read(0, size), content));
  if (GetParam() == "few_descriptors") {
    EXPECT_TRUE(fails([&] { store->check_unchanged(); }, ErrorKind::storage, "changed"));
    return;
  }
  store->check_unchanged();
  if (store->uncached_refusal()) return;
  start_read(0, align_up(size, store->traits().alignment)).get();
  EXPECT_TRUE(same_values(buffer_content(), content));
}

INSTANTIATE_TEST_SUITE_P(For, StoreConformance,
                         testing::Values("uring", "threads", "tmpfs", "short_reads",
                                         "few_descriptors"),
                         [](const auto& kind) { return kind.param; });

// What a remote store must do, however much of its object is in the node's cache.
class RemoteStoreConformance : public testing::TestWithParam<std::string> {
 protected:
  static constexpr std::uint64_t size = MiB + 123;

  RemoteStoreConformance() {
    if (GetParam() == "half_cached") start_read(size / 4, size / 2);
    store = storage_->open(url, storage::Opening::immutable);
  }

  Bytes start_read(std::uint64_t offset, std::uint64_t length, bool from_server = false) const {
    const std::uint64_t unit = store->traits().alignment;
    const std::uint64_t begin = align_down(offset, unit);
    Bytes bytes(align_up(offset + length, unit) - begin, '\0');
    await([&](CancelToken cancel, const DoneCallback& end) {
      store->start({Direction::read, begin, std::as_writable_bytes(std::span(bytes)),
                    offset + length - begin, cancel, from_server},
                   [end](std::exception_ptr error, Route) { end(std::move(error)); });
    });
    return bytes.substr(offset - begin, length);
  }

  Random random{3};
  const Folder folder;
  const Bytes content = random_bytes(random, size);
  WebServer server;
  const storage::Location url = storage::Location::parse(server.put("/file", content));
  const StoreFaults faults_{.short_reads = true};
  const std::shared_ptr<storage::Backend> storage_ = storage::make_storage(
      {.cache_dir = GetParam() == "uncached" ? "" : folder.path()},
      [this](const fs::path& path, storage::Opening opening) {
        return open_faulty_store(path, faults_, opening,
                                 std::make_shared<storage::cufile::CuFileEngine>(node::Settings()));
      });
  std::unique_ptr<storage::Store> store = storage_->open(url, storage::Opening::immutable);
};

TEST_P(RemoteStoreConformance, ReadsAnyRangeByEachCallOrRefuses) {
  EXPECT_EQ(store->traits().size, size);
  for (int i = 0; i < 40; ++i) {
    const std::uint64_t offset = pick(random, 0, size - 1);
    const Bytes wanted = content.substr(offset, pick(random, 1, size / 8));
    Bytes bytes(wanted.size(), '\0');
    const auto out = std::as_writable_bytes(std::span(bytes));
    if (store->remote()->is_local({offset, out.size()})) {
      store->require_local().read(offset, out);
    } else {
      EXPECT_THROW(store->require_local().read(offset, out), RouteUnavailable);
      store->read(offset, out);
    }
    EXPECT_TRUE(same_values(bytes, wanted));
    EXPECT_TRUE(same_values(start_read(offset, wanted.size()), wanted));
  }
}

TEST_P(RemoteStoreConformance, NoticesARewrite) {
  server.put("/file", content);
  EXPECT_TRUE(fails([&] { start_read(0, size); }, ErrorKind::storage, "changed"));
  EXPECT_TRUE(fails([&] { start_read(size / 2, 1, true); }, ErrorKind::storage, "changed"));
}

TEST_P(RemoteStoreConformance, EndsAnAccessThatIsCancelled) {
  server.script([](unsigned) { return WebServer::Fault::stall; });
  const CancelScope scope([] { throw std::domain_error("stop"); });
  EXPECT_THROW(start_read(0, size), std::domain_error);
}

INSTANTIATE_TEST_SUITE_P(For, RemoteStoreConformance,
                         testing::Values("uncached", "cached", "half_cached"),
                         [](const auto& kind) { return kind.param; });

}  // namespace
}  // namespace headrace::test
