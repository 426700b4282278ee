// Packed files through the whole pipeline.
#include <cstring>

#include "packed_rig.hpp"
#include "util/crc32c.hpp"
#include "web_server.hpp"

namespace headrace::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Pair;

class Packed : public PackedRig {};

TEST_P(Packed, EveryCodecAndRouteGivesTheSameTensors) {
  faults.short_reads = true;
  for (const Codec codec : {Codec::ans, Codec::zstd, Codec::lz4}) {
    const Report saved = pack(model, codec);
    EXPECT_LT(fs::file_size(path), saved.bytes * 9 / 10);
    for (const Route route : {Route::staged, Route::cached}) {
      const Loaded loaded = load(path, options(route));
      expect_model(loaded, model);
      EXPECT_TRUE(loaded.report.verified);
      EXPECT_THAT(loaded.report.routes, ElementsAre(Pair(route, saved.bytes)));
      EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair(decoder(codec), saved.bytes)));
      EXPECT_LT(loaded.report.storage_bytes, saved.bytes);
    }
    EXPECT_EQ(verify(path, options()).bytes, saved.bytes);
  }
  EXPECT_TRUE(fails([&] { load(path, options(Route::mapped)); }, ErrorKind::route, "packed"));
}

TEST_P(Packed, SlicesAndConvertsInSlotsOfAnySize) {
  pack(model);
  for (const std::uint64_t size : {64 * KiB, 128 * KiB, 192 * KiB, 512 * KiB}) {
    settings.chunk_size = size;
    for (const Route route : {Route::staged, Route::cached}) {
      LoadOptions wanted = options(route);
      expect_model(load(path, wanted), model);
      expect_slices(path, wanted);
      wanted.dtype = DType::f16;
      expect_slices(path, wanted);
    }
  }
}

TEST_P(Packed, TheFileDoesNotDependOnTheEngine) {
  pack(model);
  const Bytes first = read_file(path);
  settings.threads = 1;
  settings.chunk_size = 64 * KiB;
  settings.pinned_budget = MiB;
  for (const std::uint64_t budget : {MiB, 0UL}) {
    settings.decode_gpu_budget = budget;
    pack(model);
    EXPECT_TRUE(same_values(read_file(path), first));
  }
}

TEST_P(Packed, SavesInTheBackground) {
  save_async(on_device(model), path, {.engine = options().engine, .codec = Codec::ans}).result();
  const Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair(decoder(), loaded.report.bytes)));
}

TEST_P(Packed, RowsReadOnlyTheirOwnFrames) {
  pack(model);
  LoadOptions wanted = options(Route::cached);
  wanted.names = {{"wide"}};
  wanted.slices["wide"] = {{100, 102}};
  EXPECT_LT(load(path, wanted).report.storage_bytes, 64 * KiB);
}

TEST_P(Packed, GoesOnWhenUncachedReadsAreRefused) {
  pack(model);
  faults.is_cached = [](Extent) { return false; };
  faults.uncached_errno = EINVAL;
  const Loaded loaded = load(path, options());
  expect_model(loaded, model);
  EXPECT_THAT(codes(loaded.report.fallbacks), Contains("o_direct_refused"));
}

TEST_P(Packed, ComesFromAServerAndFromTheCache) {
  pack(model);
  WebServer server;
  const std::string url = server.put("/model", read_file(path));
  for (int round = 0; round < 3; ++round, settings.cache_dir = folder.path()) {
    expect_slices(url, options());
    expect_model(load(url, options()), model);
  }
}

TEST_P(Packed, AFailedWriteLeavesTheOldFile) {
  pack(model);
  const Bytes first = read_file(path);
  faults.uncached_errno = EINVAL;
  faults.before_write = [&](const storage::StoreTraits&, Extent extent) {
    if (extent.end() > first.size() / 2) throw Error(ErrorKind::storage, "bad sector", EIO);
  };
  for (const Codec codec : {Codec::ans, Codec::lz4})
    EXPECT_TRUE(fails([&] { pack(model, codec); }, ErrorKind::storage, "bad sector"));
  EXPECT_TRUE(same_values(read_file(path), first));
}

TEST_P(Packed, ADamagedFrameNamesItsTensor) {
  pack({model.end() - 3, model.end() - 2});
  Bytes damaged = read_file(path);
  damaged[damaged.size() / 2] ^= 4;
  LoadOptions careless = options();
  careless.verify = Verify::never;
  EXPECT_TRUE(fails([&] { load(folder.write("bad", damaged), careless); }, ErrorKind::checksum,
                    "bad: tensor 'wide' is damaged"));
}

TEST_P(Packed, ASaveInTheBackgroundWritesTheSameFile) {
  const auto tensors = on_device({random_tensor(random, {"a", DType::f32, {0, 3}}),
                                  random_tensor(random, {"b", DType::f32, {7}}),
                                  random_tensor(random, {"c", DType::f32, {0}})});
  const SaveOptions wanted{.engine = options().engine, .codec = Codec::ans};
  save(tensors, path, wanted);
  save_async(tensors, folder.path() / "later", wanted).result();
  EXPECT_TRUE(same_values(read_file(folder.path() / "later"), read_file(path)));
}

// A crafted file can have valid checksums, so they do not protect the decoder.
TEST_P(Packed, CraftedFramesStayWithinTheirMemory) {
  const auto put_crc = [](Bytes& file, std::size_t at, std::size_t begin, std::size_t end) {
    const std::uint32_t crc = crc32c(std::as_bytes(std::span(file).subspan(begin, end - begin)));
    std::memcpy(&file[at], &crc, sizeof crc);
  };
  Stored tensor = model.end()[-3];
  tensor.info.shape = {10'000};
  tensor.bytes.resize(20'000);
  const LoadOptions same = options();
  for (const Codec codec : {Codec::ans, Codec::zstd, Codec::lz4}) {
    pack({tensor}, codec);
    const Bytes sound = read_file(path);
    constexpr std::size_t index = 40 + 4096;
    constexpr std::size_t frame = index + 8;
    unsigned refused = 0;
    for (int round = 0; round < 60; ++round) {
      Bytes crafted = sound;
      crafted[round % 4 == 0 ? pick(random, index + 4, frame - 1)
                             : sound.size() - pick(random, 1, 200)] = random_bytes(random, 1)[0];
      put_crc(crafted, index, frame, crafted.size());
      put_crc(crafted, 32, index, frame);
      put_crc(crafted, 36, 0, 36);
      try {
        EXPECT_EQ(load(folder.write("crafted", crafted), same).report.bytes, 20'000U);
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::format) << error.what();
        ++refused;
      }
    }
    EXPECT_GT(refused, 10U);
  }
}

INSTANTIATE_TEST_SUITE_P(On, Packed, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
