#include <algorithm>

#include "rig.hpp"

namespace headrace::test {
namespace {

class SafeOpen : public Rig {
 protected:
  static constexpr std::uint64_t each = 100'000;
  const TestModel model = even_model(60, each);
  const fs::path path = folder.write("model", serialise(model));
};

TEST_P(SafeOpen, ReadsEachByteOnceInOrder) {
  Reader reader = safe_open(path, options());
  for (const Stored& tensor : model) expect_tensor(reader.get_tensor(tensor.info.name), tensor);
  EXPECT_EQ(reader.report().bytes, 60 * each);
}

TEST_P(SafeOpen, ReadsNothingAheadOfScatteredRequests) {
  Reader reader = safe_open(path, options());
  for (const std::size_t i : {40U, 41U, 7U, 30U, 2U})
    expect_tensor(reader.get_tensor(model[i].info.name), model[i]);
  EXPECT_EQ(reader.report().bytes, 5 * each);
  EXPECT_TRUE(fails([&] { reader.get_tensor("absent"); }, ErrorKind::argument, "'absent'"));
}

TEST_P(SafeOpen, ATensorAskedForTwiceComesInNewMemory) {
  Reader reader = safe_open(path, options());
  for (std::size_t i = 0; i < 10; ++i) reader.get_tensor(model[i].info.name);
  const Tensor first = reader.get_tensor("t00010");
  const Tensor second = reader.get_tensor("t00010");
  EXPECT_NE(first.memory.data, second.memory.data);
  expect_tensor(first, model[10]);
  expect_tensor(second, model[10]);
}

TEST_P(SafeOpen, AFaultInATensorReadAheadHitsOnlyThatTensor) {
  const std::uint64_t bad = fs::file_size(path) - 30 * each + 10;
  faults.before_read = [&](auto&, Extent extent, bool) {
    if (extent.offset <= bad && bad < extent.end())
      throw Error(ErrorKind::storage, "bad sector", EIO);
  };
  Reader reader = safe_open(path, options());
  for (const Stored& tensor : model) {
    if (tensor.info.name == "t00030") {
      EXPECT_TRUE(fails([&] { reader.get_tensor("t00030"); }, ErrorKind::storage, "bad sector"));
    } else {
      expect_tensor(reader.get_tensor(tensor.info.name), tensor);
    }
  }
}

TEST_P(SafeOpen, ServesManyThreads) {
  Reader reader = safe_open(path, options());
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (std::size_t turn = next++; turn < 2 * model.size(); turn = next++) {
        const Stored& tensor = model[turn % model.size()];
        expect_tensor(reader.get_tensor(tensor.info.name), tensor);
        expect_tensor(reader.get_slice(tensor.info.name, {{5, 99}}),
                      {{"part", DType::u8, {94}}, tensor.bytes.substr(5, 94)});
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(On, SafeOpen, testing::ValuesIn(every_hardware), hardware_name);

class ReadAheadMemory : public SafeOpen {};

TEST_P(ReadAheadMemory, StaysWithinTheScratchBudgetAndGoesWithTheReader) {
  settings.scratch_budget = MiB;
  {
    const LoadOptions shared = options();
    Reader reader = safe_open(path, shared);
    Reader other = safe_open(path, shared);
    for (Reader* each_one : {&reader, &other}) {
      for (std::size_t i = 0; i < 40; ++i) each_one->get_tensor(model[i].info.name);
    }
    EXPECT_GT(deferred.usage().allocated, 2 * each);
  }
  EXPECT_LE(deferred.usage().peak_allocated, MiB + each);
  EXPECT_EQ(deferred.usage().allocated, 0U);
}

TEST_P(ReadAheadMemory, GivesWayWhenTheDeviceIsFull) {
  deferred.set({.capacity = 3 * each});
  Reader reader = safe_open(path, options());
  for (const Stored& tensor : model) expect_tensor(reader.get_tensor(tensor.info.name), tensor);
}

INSTANTIATE_TEST_SUITE_P(On, ReadAheadMemory, testing::Values(Hardware::deferred), hardware_name);

}  // namespace
}  // namespace headrace::test
