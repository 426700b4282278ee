// Tables on every device, and their look-ups beside other transfers.
#include <future>

#include "headrace/table.hpp"
#include "rig.hpp"

namespace headrace::test {
namespace {

class Tables : public Rig {
 protected:
  static constexpr std::uint64_t table_row = 3000;

  static Table open_table(const fs::path& path, const LoadOptions& load, bool is_writable = false) {
    return Table(path, std::nullopt, {load, is_writable, RawRows{{table_row}}});
  }

  static Tensor index_of(std::vector<std::int32_t>& values) {
    return {DType::i32,
            {values.size()},
            {reinterpret_cast<std::byte*>(values.data()), 4 * values.size()}};
  }
};

TEST_P(Tables, RowsComeInTheOrderOfTheIndexByEveryRoute) {
  const Bytes stored = random_bytes(random, 400 * table_row);
  const fs::path path = folder.write("rows.bin", stored);
  std::vector<std::int32_t> values;
  Bytes wanted;
  for (std::int32_t i = 0; i < 300; ++i) {
    values.push_back(i * 37 % 400);
    wanted += stored.substr(static_cast<std::size_t>(values.back()) * table_row, table_row);
  }
  for (const Route route : every_route) {
    const Table table = open_table(path, options(route));
    EXPECT_TRUE(download(table.gather(index_of(values)).memory) == wanted);
    EXPECT_EQ(table.report().routes.at(route), wanted.size());
  }
}

TEST_P(Tables, AScatterWritesOnlyItsRowsOrNone) {
  Bytes wanted = random_bytes(random, 5 * table_row);
  const fs::path path = folder.write("rows.bin", wanted);
  const Table table = open_table(path, options(), true);
  const Bytes fresh = random_bytes(random, 2 * table_row);
  const Tensor rows{DType::u8, {2, table_row}, upload(fresh)};
  std::vector<std::int32_t> values{0, 5};
  EXPECT_TRUE(fails([&] { table.scatter(index_of(values), {&rows, 1}); }, ErrorKind::argument,
                    "the index 5 is out of range"));
  values = {-1, 1};
  table.scatter(index_of(values), {&rows, 1});
  wanted.replace(4 * table_row, table_row, fresh, 0, table_row);
  wanted.replace(table_row, table_row, fresh, table_row, table_row);
  values = {0, 1, 2, 3, 4};
  EXPECT_TRUE(download(table.gather(index_of(values)).memory) == wanted);
}

// Each read of the large file waits for a permit, of which there are enough for only a few.
TEST_P(Tables, ALookUpDoesNotWaitForTheQueueOfABulkRead) {
  const fs::path large = folder.write("large.bin", Bytes(40 * MiB, 'x'));
  const fs::path path = folder.write("rows.bin", random_bytes(random, 9 * table_row));
  std::counting_semaphore<> permits(0);
  faults.is_cached = [](Extent) { return true; };
  faults.before_read = [&](const storage::StoreTraits& file, Extent, bool) {
    if (file.size == 40 * MiB) permits.acquire();
  };
  const LoadOptions load = options();
  const Table table = open_table(path, load);
  std::vector<std::int32_t> values{7, 2};
  const Tensor rows = table.allocate({2});
  FileTransfer bulk =
      open(large, OpenMode::read, load.engine).read(upload(Bytes(40 * MiB, '\0')), 0);
  auto look_up =
      std::async(std::launch::async, [&] { table.gather(index_of(values), {&rows, 1}); });
  permits.release(2);
  EXPECT_EQ(look_up.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_FALSE(bulk.done());
  permits.release(1'000'000);
}

INSTANTIATE_TEST_SUITE_P(On, Tables, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
