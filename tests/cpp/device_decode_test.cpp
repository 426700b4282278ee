// Frames that a GPU decodes, and every fallback to the CPU.
#include <fmt/format.h>

#include <future>
#include <thread>

#include "device/nvcomp.hpp"
#include "packed_rig.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

bool needs_nvcomp() { return std::getenv("TESTS_NEED_NVCOMP") != nullptr; }

// Every other byte is noise, so that planes of both kinds meet in each frame.
Stored half_noise(Random& random, TensorInfo info) {
  Stored tensor = random_tensor(random, std::move(info));
  for (std::size_t at = 1; at < tensor.bytes.size(); at += 2)
    tensor.bytes[at] = static_cast<char>(0x3c + at / 64 % 2);
  return tensor;
}

class DeviceDecode : public PackedRig {
 protected:
  void expect_cpu_decodes(const std::string& code) {
    const Loaded loaded = load(path, options(Route::cached));
    expect_model(loaded, model);
    EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("cpu", loaded.report.bytes)));
    EXPECT_THAT(codes(loaded.report.fallbacks), ElementsAre(code));
  }

  TestModel long_model() { return {half_noise(random, {"long", DType::bf16, {2 * MiB + 3}})}; }
};

TEST_P(DeviceDecode, EveryWidthIsMergedAndConvertedAsOnTheCpu) {
  TestModel tensors;
  for (const DType dtype : {DType::u8, DType::f8_e4m3, DType::f16, DType::bf16, DType::f32,
                            DType::c64, DType::f64, DType::i64}) {
    for (const std::uint64_t size : {1U, 1001U, 1002U, 70'001U})
      tensors.push_back(half_noise(random, {fmt::format("t{}", tensors.size()), dtype, {size}}));
  }
  settings.chunk_size = 256 * KiB;
  for (const Codec codec : {Codec::zstd, Codec::lz4, Codec::gdeflate}) {
    if (codec == Codec::gdeflate && !needs_nvcomp()) continue;
    pack(tensors, codec);
    LoadOptions wanted = options(Route::cached);
    for (const auto dtype : {std::optional<DType>(), {DType::bf16}, {DType::f64}}) {
      wanted.dtype = dtype;
      const Loaded loaded = load(path, wanted);
      for (const Stored& each : tensors)
        expect_tensor(loaded.tensors.at(each.info.name), expected(each, {}, dtype));
      EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("gpu", loaded.report.bytes)));
      EXPECT_THAT(loaded.report.fallbacks, IsEmpty());
    }
  }
}

TEST_P(DeviceDecode, LoadsOfTwoCodecsShareOneLane) {
  pack(model, Codec::lz4);
  const fs::path other = folder.write("other", read_file(path));
  pack(model, Codec::zstd);
  settings.decode_gpu_budget = MiB;
  const LoadOptions shared = options();
  for (int round = 0; round < 5; ++round) {
    auto beside = std::async(std::launch::async, [&] { return load(other, shared); });
    expect_model(load(path, shared), model);
    const Loaded loaded = beside.get();
    expect_model(loaded, model);
    EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("gpu", loaded.report.bytes)));
  }
}

TEST_P(DeviceDecode, WithNoBudgetTheCpuDecodes) {
  pack(model);
  settings.decode_gpu_budget = 0;
  const Loaded loaded = load(path, options(Route::cached));
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("cpu", loaded.report.bytes)));
  EXPECT_THAT(loaded.report.fallbacks, IsEmpty());
  settings.decode_gpu_budget = 256;
  expect_cpu_decodes("decode_budget_low");
}

INSTANTIATE_TEST_SUITE_P(On, DeviceDecode, testing::Values(Hardware::deferred, Hardware::gpu),
                         hardware_name);

class DecodeLanes : public DeviceDecode {};

TEST_P(DecodeLanes, ChunksThatWaitGoTogetherWithinTheBudget) {
  const TestModel tensors = long_model();
  pack(tensors);
  settings.decode_gpu_budget = 4 * MiB;
  deferred.set({.batch_time = std::chrono::milliseconds(5)});
  expect_model(load(path, options(Route::cached)), tensors);
  EXPECT_GT(deferred.usage().largest_batch, 1U);
  EXPECT_LE(deferred.usage().peak_allocated, tensors[0].bytes.size() + 4 * MiB);
  EXPECT_EQ(deferred.usage().allocated, 0U);
}

TEST_P(DecodeLanes, OnlyGathersTakeASecondKernel) {
  pack({half_noise(random, {"w", DType::bf16, {300, 700}})});
  LoadOptions wanted = options();
  const auto is_fused = [&] {
    const DeferredGpu::Usage before = deferred.usage();
    load(path, wanted);
    EXPECT_GT(deferred.usage().batches, before.batches);
    return deferred.usage().unfused_chunks == before.unfused_chunks;
  };
  EXPECT_TRUE(is_fused());
  wanted.dtype = DType::f32;
  EXPECT_TRUE(is_fused());
  wanted.slices["w"] = {{7, 200}};
  EXPECT_TRUE(is_fused());
  wanted.slices["w"] = {{7, 200}, {5, 9}};
  EXPECT_FALSE(is_fused());
}

TEST_P(DecodeLanes, TheCpuDecodesWhatTheDeviceCannot) {
  pack(model);
  deferred.set({.has_no_decoder = true});
  expect_cpu_decodes("no_nvcomp");
  deferred.set({.rejects_batches = true});
  expect_cpu_decodes("gpu_decode_failed");
  deferred.set({.capacity = 16 * MiB});
  expect_cpu_decodes("no_gpu_scratch");
}

TEST_P(DecodeLanes, AGpuWithRoomForOneLaneUsesThat) {
  const TestModel tensors = long_model();
  pack(tensors);
  settings.decode_gpu_budget = 4 * MiB;
  deferred.set({.capacity = tensors[0].bytes.size() + MiB});
  const Loaded loaded = load(path, options());
  expect_model(loaded, tensors);
  EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("gpu", loaded.report.bytes)));
}

TEST_P(DecodeLanes, LanesLeaveRoomForTensorsThatComeLater) {
  TestModel tensors;
  // So many that the last is not allocated with the first.
  while (tensors.size() < 2100)
    tensors.push_back(half_noise(random, {fmt::format("a{}", tensors.size()), DType::bf16, {64}}));
  tensors.push_back(long_model()[0]);
  const std::uint64_t bytes = pack(tensors).bytes;
  settings.decode_gpu_budget = 4 * MiB;
  deferred.set({.capacity = bytes + MiB / 2});
  LoadOptions slow = options(Route::cached);
  slow.progress = [](auto, auto) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  const Loaded loaded = load(path, slow);
  expect_model(loaded, tensors);
  EXPECT_THAT(codes(loaded.report.fallbacks), ElementsAre("no_gpu_scratch"));
}

TEST_P(DecodeLanes, MoreAreTakenOnceThereIsRoomAgain) {
  const TestModel tensors = long_model();
  const std::uint64_t bytes = pack(tensors).bytes;
  settings.decode_gpu_budget = 4 * MiB;
  const LoadOptions same = options(Route::cached);
  const std::chrono::milliseconds slow(5);
  deferred.set({.capacity = bytes + MiB, .batch_time = slow});
  load(path, same);
  EXPECT_EQ(deferred.usage().allocated, MiB);
  deferred.set({.batch_time = slow});
  load(path, same);
  EXPECT_GT(deferred.usage().allocated, MiB);
}

TEST_P(DecodeLanes, ADamagedFrameNeverReachesTheDecoder) {
  pack({half_noise(random, {"w", DType::bf16, {20'000}})});
  Bytes damaged = read_file(path);
  damaged[damaged.size() - 20] ^= 1;
  EXPECT_TRUE(fails([&] { load(folder.write("bad", damaged), options()); }, ErrorKind::checksum,
                    "tensor 'w' is damaged"));
  EXPECT_EQ(deferred.usage().batches, 0U);
}

TEST_P(DecodeLanes, AFailedBatchIsAnErrorAndLeavesTheEngineUsable) {
  const TestModel tensors = long_model();
  pack(tensors);
  settings.decode_gpu_budget = MiB;
  const LoadOptions same = options();
  for (int batch = 0; batch < 6; ++batch) {
    deferred.set({.failing_delivery = batch});
    EXPECT_TRUE(fails([&] { load(path, same); }, ErrorKind::device, "pretended"));
    EXPECT_EQ(deferred.usage().unfinished, 0U);
  }
  expect_model(load(path, same), tensors);
}

INSTANTIATE_TEST_SUITE_P(On, DecodeLanes, testing::Values(Hardware::deferred), hardware_name);

// These calls need no GPU, so they check the real library's names and parameters anywhere.
TEST(Nvcomp, SizesItsTemporaryMemory) {
  try {
    device::nvcomp::require();
  } catch (const RouteUnavailable& refusal) {
    ASSERT_FALSE(needs_nvcomp()) << refusal.what();
    GTEST_SKIP() << refusal.what();
  }
  const std::size_t size = device::nvcomp::temporary_size(Codec::zstd, 64, 2 * MiB, nullptr);
  EXPECT_GT(size, 2 * MiB);
  EXPECT_LT(size, 8 * MiB) << "a lane is sized for less";
  EXPECT_LT(device::nvcomp::temporary_size(Codec::lz4, 64, 2 * MiB, nullptr), MiB);
  EXPECT_LT(device::nvcomp::temporary_size(Codec::gdeflate, 64, 2 * MiB, nullptr), MiB);
}

}  // namespace
}  // namespace headrace::test
