// Frames that a GPU decodes or encodes, and every fallback to the CPU.
#include <fmt/format.h>

#include <bit>
#include <future>
#include <thread>

#include "headrace/checkpoints.hpp"
#include "model/jobs.hpp"
#include "packed_rig.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

// Every other byte is noise, so that planes of both kinds meet in each frame.
Stored half_noise(Random& random, TensorInfo info) {
  Stored tensor = random_tensor(random, std::move(info));
  for (std::size_t at = 1; at < tensor.bytes.size(); at += 2)
    tensor.bytes[at] = static_cast<char>(0x3c + at / 64 % 2);
  return tensor;
}

// Each byte of a number has a distribution of its own: constant, skewed, nearly even, or even.
Stored skewed(Random& random, TensorInfo info) {
  Stored tensor = random_tensor(random, std::move(info));
  const std::uint64_t first_kind = pick(random, 0, 3);
  const std::size_t width = std::max(1U, bit_width(tensor.info.dtype) / 8);
  for (std::size_t at = 0; at < tensor.bytes.size(); ++at) {
    const auto noise = static_cast<unsigned char>(tensor.bytes[at]);
    const std::array<int, 4> kinds{0, std::countr_zero(random()),
                                   noise % 2 == 0 ? noise % 200 : noise, noise};
    tensor.bytes[at] = static_cast<char>(kinds.at((first_kind + at % width) % kinds.size()));
  }
  return tensor;
}

class DeviceCodec : public PackedRig {
 protected:
  void expect_cpu_decodes(const std::string& code) {
    const Loaded loaded = load(path, options(Route::cached));
    expect_model(loaded, model);
    EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("cpu", loaded.report.bytes)));
    EXPECT_THAT(codes(loaded.report.fallbacks), ElementsAre(code));
  }

  TestModel every_width() {
    TestModel tensors;
    for (const DType dtype : {DType::u8, DType::f8_e4m3, DType::f16, DType::bf16, DType::f32,
                              DType::i32, DType::c64, DType::f64, DType::i64}) {
      for (const std::uint64_t size : {1U, 1001U, 1002U, 8193U, 32'769U, 70'001U})
        tensors.push_back(skewed(random, {fmt::format("t{}", tensors.size()), dtype, {size}}));
    }
    return tensors;
  }

  Bytes packed_by_cpu(const std::map<std::string, Tensor>& tensors) {
    const std::uint64_t budget = std::exchange(settings.decode_gpu_budget, 0);
    save(tensors, folder.path() / "cpu", {.engine = options().engine, .codec = Codec::ans});
    settings.decode_gpu_budget = budget;
    return read_file(folder.path() / "cpu");
  }

  TestModel long_model() { return {half_noise(random, {"long", DType::bf16, {2 * MiB + 3}})}; }
};

TEST_P(DeviceCodec, EveryWidthIsDecodedAndConvertedAsOnTheCpu) {
  const TestModel tensors = every_width();
  settings.chunk_size = 256 * KiB;
  pack(tensors);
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

TEST_P(DeviceCodec, EveryWidthIsEncodedAsOnTheCpu) {
  const auto tensors = on_device(every_width());
  const Bytes wanted = packed_by_cpu(tensors);
  settings.snapshot_host_budget = 8 * MiB;
  for (const std::uint64_t budget : {MiB, 120 * MiB}) {
    settings.decode_gpu_budget = budget;
    const SaveOptions packing{.engine = options().engine, .codec = Codec::ans};
    const Report saved = save(tensors, path, packing);
    EXPECT_TRUE(same_values(read_file(path), wanted));
    EXPECT_THAT(codes(saved.not_direct), testing::Not(testing::Contains("packed")));
    const Report later = save_async(tensors, path, packing).result();
    EXPECT_TRUE(same_values(read_file(path), wanted));
    EXPECT_THAT(later.snapshot, ElementsAre(Pair("pinned", testing::Lt(saved.bytes * 9 / 10))));
    EXPECT_EQ(later.bytes, saved.bytes);
  }
}

TEST_P(DeviceCodec, TheHostsTensorsShareFramesAndBlocksWithTheGpus) {
  TestModel all = every_width();
  auto tensors = on_device(all);
  for (std::size_t i = 0; i < all.size(); i += 2) {
    tensors.at(all[i].info.name).memory = {reinterpret_cast<std::byte*>(all[i].bytes.data()),
                                           all[i].bytes.size()};
  }
  faults.is_cached = [](Extent) { return false; };
  const Report saved = save(tensors, path, {.engine = options().engine, .codec = Codec::ans});
  EXPECT_THAT(saved.routes, ElementsAre(Pair(Route::staged, saved.bytes)));
  EXPECT_TRUE(same_values(read_file(path), packed_by_cpu(tensors)));
  expect_model(load(path, options()), all);
}

TEST_P(DeviceCodec, ASnapshotFitsWhereAPlainOneDoesNot) {
  const TestModel tensors{half_noise(random, {"a", DType::bf16, {MiB}}),
                          half_noise(random, {"b", DType::bf16, {MiB}})};
  for (const auto& [budget, streamed] :
       {std::pair(3 * MiB, 0UL), {2 * MiB, 2 * MiB}, {0, 4 * MiB}}) {
    settings.snapshot_host_budget = budget;
    const auto sources = on_device(tensors);
    Save saving = save_async(sources, path, {.engine = options().engine, .codec = Codec::ans});
    scribble_later(sources.at("a").memory);
    finish_scribbling();
    EXPECT_EQ(Report(saving.result()).snapshot["streamed"], streamed);
    expect_model(load(path, options()), tensors);
  }
}

TEST_P(DeviceCodec, EncodingWaitsForTheStream) {
  const auto tensors = on_device(long_model());
  const Region& memory = tensors.at("long").memory;
  save_async(tensors, path,
             {.stream = scribble_later(memory), .engine = options().engine, .codec = Codec::ans})
      .result();
  finish_scribbling();
  EXPECT_TRUE(
      same_values(download(load(path, options()).tensors.at("long").memory), download(memory)));
}

TEST_P(DeviceCodec, LoadsAndSavesShareASmallBudget) {
  pack(model);
  settings.decode_gpu_budget = MiB;
  const LoadOptions shared = options();
  const auto tensors = on_device(model);
  const auto save_and_load = [&](const char* name) {
    save(tensors, folder.path() / name, {.engine = shared.engine, .codec = Codec::ans});
    return load(folder.path() / name, shared);
  };
  for (int round = 0; round < 3; ++round) {
    auto beside = std::async(std::launch::async, save_and_load, "beside");
    expect_model(save_and_load("own"), model);
    const Loaded loaded = beside.get();
    expect_model(loaded, model);
    EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("gpu", loaded.report.bytes)));
  }
}

TEST_P(DeviceCodec, ARestoreIsVerifiedOnTheGpu) {
  const Checkpoints run(folder.path() / "run");
  const TestModel tensors = every_width();
  const LoadOptions same = options();
  run.save(1, on_device(tensors), {.engine = same.engine, .codec = Codec::ans}).result();
  const auto targets = on_device(every_width());
  EXPECT_TRUE(run.restore(targets, 1, same)->report.verified);
  for (const Stored& each : tensors) expect_tensor(targets.at(each.info.name), each);

  const model::ModelReader reader(Source(folder.path() / "run/step-000000001"), same);
  const Report checked = model::verify_model(reader, same, true);
  EXPECT_THAT(checked.decoded, ElementsAre(Pair("gpu", checked.bytes)));
}

TEST_P(DeviceCodec, TheCpuDecodesTheOtherCodecs) {
  pack(model, Codec::zstd);
  expect_cpu_decodes("cpu_codec");
}

TEST_P(DeviceCodec, WithNoBudgetTheCpuDecodes) {
  pack(model);
  settings.decode_gpu_budget = 0;
  const Loaded loaded = load(path, options(Route::cached));
  expect_model(loaded, model);
  EXPECT_THAT(loaded.report.decoded, ElementsAre(Pair("cpu", loaded.report.bytes)));
  EXPECT_THAT(loaded.report.fallbacks, IsEmpty());
  settings.decode_gpu_budget = 256;
  expect_cpu_decodes("decode_budget_low");
}

INSTANTIATE_TEST_SUITE_P(On, DeviceCodec, testing::Values(Hardware::deferred, Hardware::gpu),
                         hardware_name);

class CodecMemory : public DeviceCodec {};

TEST_P(CodecMemory, StaysWithinTheBudget) {
  const TestModel tensors = long_model();
  settings.decode_gpu_budget = 4 * MiB;
  pack(tensors);
  EXPECT_EQ(deferred.usage().encoded_frames, 65U);
  expect_model(load(path, options(Route::cached)), tensors);
  EXPECT_LE(deferred.usage().peak_allocated, tensors[0].bytes.size() + 4 * MiB);
  EXPECT_EQ(deferred.usage().allocated, 0U);
}

TEST_P(CodecMemory, TheCpuCodesForAFullGpu) {
  deferred.set({.capacity = 16 * MiB});
  EXPECT_THAT(codes(pack(model).fallbacks), ElementsAre("no_gpu_scratch"));
  const Report later =
      save_async(on_device(model), path, {.engine = options().engine, .codec = Codec::ans})
          .result();
  EXPECT_THAT(codes(later.fallbacks), ElementsAre("no_gpu_scratch"));
  EXPECT_THAT(later.snapshot, ElementsAre(Pair("pinned", later.bytes)));
  expect_cpu_decodes("no_gpu_scratch");
}

TEST_P(CodecMemory, LeavesRoomForTensorsThatComeLater) {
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

TEST_P(CodecMemory, AFailedBatchIsAnErrorAndLeavesTheEngineUsable) {
  const TestModel tensors = long_model();
  pack(tensors);
  settings.decode_gpu_budget = MiB;
  const LoadOptions same = options();
  const auto sources = on_device(tensors);
  const SaveOptions packing{.engine = same.engine, .codec = Codec::ans};
  for (int batch = 0; batch < 6; ++batch) {
    deferred.set({.failing_delivery = batch});
    EXPECT_TRUE(fails([&] { save(sources, path, packing); }, ErrorKind::device, "pretended"));
    deferred.set({.failing_delivery = batch});
    EXPECT_TRUE(fails([&] { save_async(sources, path, packing); }, ErrorKind::device, "pretended"));
    deferred.set({.failing_delivery = batch});
    EXPECT_TRUE(fails([&] { load(path, same); }, ErrorKind::device, "pretended"));
    EXPECT_EQ(deferred.usage().unfinished, 0U);
  }
  expect_model(load(path, same), tensors);
}

INSTANTIATE_TEST_SUITE_P(On, CodecMemory, testing::Values(Hardware::deferred), hardware_name);

}  // namespace
}  // namespace headrace::test
