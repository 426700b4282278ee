// The arithmetic of checksums, and loads that are checked against them.
#include <fstream>

#include "rig.hpp"
#include "util/crc32c.hpp"

namespace headrace::test {
namespace {

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

TEST(Crc32c, GivesThePublishedCheckValues) {
  EXPECT_EQ(crc32c(bytes_of("")), 0U);
  EXPECT_EQ(crc32c(bytes_of("123456789")), 0xe3069283U);
  EXPECT_EQ(crc32c(bytes_of(Bytes(32, '\0'))), 0x8a9136aaU);
}

TEST(Crc32c, PartsJoinInAnyOrder) {
  Random random(1);
  const Bytes whole = random_bytes(random, 300'001);
  for (const std::size_t cut : {0U, 1U, 4097U, 300'000U}) {
    const std::uint32_t joined =
        crc_remainder(bytes_of(whole).subspan(cut)) ^
        crc_move_past(crc_remainder(bytes_of(whole).first(cut)), whole.size() - cut);
    EXPECT_EQ(crc_finish(joined, whole.size()), crc32c(bytes_of(whole)));
  }
}

class Checked : public Rig {
 protected:
  void write(const TestModel& model) {
    std::map<std::string, Tensor> tensors;
    for (const auto& [info, bytes] : model) {
      auto* data = reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data()));
      tensors[info.name] = {info.dtype, info.shape, {data, bytes.size()}};
    }
    save(tensors, path, {.engine = options().engine});
  }

  void flip(std::uint64_t offset) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const auto byte =
        static_cast<char>(file.seekg(static_cast<std::streamoff>(offset)).get() ^ 0x10);
    file.seekp(static_cast<std::streamoff>(offset)).put(byte);
  }

  const fs::path path = folder.path() / "model.safetensors";
};

TEST_P(Checked, SlicesAndConversionsAreVerifiedOnEveryRoute) {
  TestModel model = mixed_model(random, 25);
  model.push_back(random_tensor(random, {"wide", DType::f32, {40, 30'000}}));
  model.push_back(random_tensor(random, {"deep", DType::f16, {3, 4, 3, 4, 3, 4, 3, 90}}));
  write(model);
  for (std::size_t round = 0; round < 9; ++round) {
    LoadOptions sliced = options(every_route.at(round % 3));
    if (round % 2 == 1) sliced.dtype = DType::bf16;
    TestModel wanted;
    for (const Stored& tensor : model) {
      auto& slices = sliced.slices[tensor.info.name];
      if (round > 2 && bit_width(tensor.info.dtype) >= 8)
        slices = random_slices(random, tensor.info.shape);
      wanted.push_back(expected(tensor, slices, sliced.dtype));
    }
    const Loaded loaded = load(path, sliced);
    EXPECT_TRUE(loaded.report.verified);
    expect_model(loaded, wanted);
  }
}

TEST_P(Checked, AFlippedBitNamesItsTensorOnEveryRoute) {
  const TestModel model = even_model(5, 700'001);
  write(model);
  const std::uint64_t start = fs::file_size(path) - 5 * 700'001UL;
  for (std::size_t round = 0; round < 15; ++round) {
    const std::size_t tensor = round % 5;
    const std::array<std::uint64_t, 3> within{0, 700'000, pick(random, 0, 700'000)};
    const std::uint64_t offset = start + tensor * 700'001 + within.at(round / 5);
    flip(offset);
    LoadOptions loading = options(every_route.at(round % 3));
    const std::string named = "model.safetensors: tensor '" + model[tensor].info.name + "'";
    EXPECT_TRUE(fails([&] { load(path, loading); }, ErrorKind::checksum, named));
    EXPECT_TRUE(fails([&] { verify(path, loading); }, ErrorKind::checksum, named));
    loading.verify = Verify::never;
    EXPECT_FALSE(load(path, loading).report.verified);
    flip(offset);
  }
  EXPECT_EQ(verify(path, options()).bytes, 5 * 700'001UL);
}

TEST_P(Checked, ASliceChecksTheBlocksThatItTouchesAndNoOthers) {
  // Each row is four blocks, and the slice lies in the second of each.
  write({random_tensor(random, {"t", DType::f32, {8, 64 * KiB}})});
  const std::uint64_t last_row = fs::file_size(path) - 256 * KiB;
  LoadOptions sliced = options(Route::cached);
  sliced.slices["t"] = {{}, {20'000, 20'100}};
  EXPECT_EQ(load(path, sliced).report.storage_bytes, 512 * KiB);
  for (const std::uint64_t row : {last_row, last_row - 768 * KiB, last_row - 1792 * KiB}) {
    flip(row + 64 * KiB - 1);
    flip(row + 128 * KiB);
    EXPECT_TRUE(load(path, sliced).report.verified);
    for (const std::uint64_t offset : {64 * KiB, 80'000UL, 128 * KiB - 1}) {
      flip(row + offset);
      EXPECT_TRUE(fails([&] { load(path, sliced); }, ErrorKind::checksum, "'t' is damaged"));
      flip(row + offset);
    }
  }
}

TEST_P(Checked, AReaderFailsOnlyForTheDamagedTensor) {
  const TestModel model = even_model(12, 100'000);
  write(model);
  flip(fs::file_size(path) - 150'000);
  Reader reader(path, options());
  for (std::size_t i = 0; i < model.size(); ++i) {
    const auto read = [&] { expect_tensor(reader.get_tensor(model[i].info.name), model[i]); };
    if (i != 10) read();
    EXPECT_TRUE(i != 10 || fails(read, ErrorKind::checksum, model[i].info.name));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Checked, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
