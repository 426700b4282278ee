#include "rig.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;

class LoadInto : public Rig {
 protected:
  Tensor blank(DType dtype, const Shape& shape) {
    return {dtype, shape, upload(Bytes(TensorInfo{"", dtype, shape}.bytes(), '.')), {}, 0};
  }

  const Stored a = random_tensor(random, {"a", DType::f32, {300, 200}});
  const Stored b = random_tensor(random, {"b", DType::i64, {7}});
  const fs::path path = folder.write("model", serialise({a, b}));
};

TEST_P(LoadInto, ConvertsToEachTargetsDtype) {
  const std::map<std::string, Tensor> targets{{"a", blank(DType::f64, {300, 200})},
                                              {"b", blank(DType::i64, {7})}};
  EXPECT_EQ(load_into(targets, path, options()).bytes, 480'056U);
  expect_tensor(targets.at("a"), expected(a, {}, DType::f64));
  expect_tensor(targets.at("b"), b);
}

TEST_P(LoadInto, FillsAStridedTargetAndNotItsGaps) {
  for (const Route route : every_route) {
    // Transposed, with its rows reversed and a gap after each element.
    Bytes wanted(2 * a.bytes.size(), '.');
    const Tensor target{DType::f32, {300, 200}, upload(wanted), {-8, 2400}, 2392};
    for (std::size_t i = 0; i < 60'000; ++i)
      wanted.replace(2392 - i / 200 * 8 + i % 200 * 2400, 4, a.bytes, 4 * i, 4);
    load_into({{"a", target}}, path, options(route), false);
    EXPECT_TRUE(same_values(download(target.memory), wanted));
  }
}

TEST_P(LoadInto, ATiedTargetIsNotMissing) {
  const Tensor tied = blank(DType::f32, {300, 200});
  const Tensor row{DType::f32, {200}, tied.memory.subrange(800, 800), {}, 0};
  const Report report =
      load_into({{"a", tied}, {"head", tied}, {"row", row}, {"c", blank(DType::u8, {1})}}, path,
                options(), false);
  EXPECT_THAT(report.missing, ElementsAre("c"));
  EXPECT_THAT(report.unexpected, ElementsAre("b"));
  expect_tensor(tied, a);
}

TEST_P(LoadInto, ATargetIsNotMissingIfNeighboursFillAllOfIt) {
  TestModel model;
  std::map<std::string, Tensor> targets;
  const Tensor flat = blank(DType::u8, {60});
  const auto part = [&](std::uint64_t offset, std::uint64_t size) {
    return Tensor{DType::u8, {size}, flat.memory.subrange(offset, size), {}, 0};
  };
  for (const std::uint64_t offset : {20U, 0U, 40U, 10U}) {
    model.push_back(random_tensor(random, {std::to_string(offset), DType::u8, {10}}));
    targets[std::to_string(offset)] = part(offset, 10);
  }
  targets.insert({{"across", part(5, 25)}, {"gap", part(25, 20)}, {"past", part(45, 6)}});
  const Report report =
      load_into(targets, folder.write("parts", serialise(model)), options(), false);
  EXPECT_THAT(report.missing, ElementsAre("gap", "past"));
}

TEST_P(LoadInto, TiedTargetsTakeEqualTensorsOnly) {
  Stored head{{"head", DType::f32, {300, 200}}, a.bytes};
  const Tensor tied = blank(DType::f32, {300, 200});
  const std::map<std::string, Tensor> targets{{"a", tied}, {"head", tied}};
  const fs::path equal = folder.write("equal", serialise({a, head}));
  head.bytes[head.bytes.size() - 4] ^= 1;
  const fs::path different = folder.write("different", serialise({a, head}));
  EXPECT_TRUE(fails([&] { load_into(targets, different, options()); }, ErrorKind::mismatch,
                    "'a', 'head' are tied"));
  EXPECT_TRUE(same_values(download(tied.memory), Bytes(a.bytes.size(), '.')));
  load_into(targets, equal, options());
  expect_tensor(tied, a);
}

TEST_P(LoadInto, ARestoreChecksTiedTargetsToo) {
  const Checkpoints run(folder.path() / "run");
  const Tensor saved{DType::i64, {7}, upload(b.bytes), {}, 0};
  run.save(1, {{"x", saved}, {"y", saved}, {"z", blank(DType::i64, {7})}},
           {.engine = options().engine})
      .result();
  const Tensor tied = blank(DType::i64, {7});
  EXPECT_TRUE(fails([&] { run.restore({{"x", tied}, {"z", tied}}, 1, options()); },
                    ErrorKind::mismatch, "'x', 'z' are tied"));
  run.restore({{"x", tied}, {"y", tied}}, 1, options());
  expect_tensor(tied, b);
}

TEST_P(LoadInto, ALenientLoadMustMatchSomeName) {
  const std::map<std::string, Tensor> targets{{"module.b", blank(DType::i64, {7})}};
  EXPECT_TRUE(fails([&] { load_into(targets, path, options(), false); }, ErrorKind::mismatch,
                    "extra prefix 'module.'"));
}

TEST_P(LoadInto, ChecksEverythingBeforeItWrites) {
  const Tensor good = blank(DType::f32, {300, 200});
  const auto with = [&](const std::string& name, const Tensor& other) {
    return [=, this] { load_into({{"a", good}, {name, other}}, path, options()); };
  };
  Tensor expanded = blank(DType::i64, {7});
  expanded.strides = {0};
  Tensor overlong = expanded;
  overlong.strides = {16};
  EXPECT_TRUE(fails(with("b", blank(DType::i64, {8})), ErrorKind::mismatch, "shape [7]"));
  EXPECT_TRUE(fails(with("b", blank(DType::f64, {7})), ErrorKind::mismatch, "is I64"));
  EXPECT_TRUE(
      fails(with("c", blank(DType::i64, {7})), ErrorKind::mismatch, "missing from it: 'c'"));
  EXPECT_TRUE(fails(with("b", expanded), ErrorKind::argument, "overlap"));
  EXPECT_TRUE(fails(with("b", overlong), ErrorKind::argument, "does not fit"));
  EXPECT_TRUE(same_values(download(good.memory), Bytes(a.bytes.size(), '.')));
}

TEST_P(LoadInto, FillsTargetsOnTheHostAndTheDeviceInOneJob) {
  Bytes on_host(b.bytes.size(), '.');
  const Tensor host{
      DType::i64,
      {7},
      {reinterpret_cast<std::byte*>(on_host.data()), on_host.size(), DeviceId(), nullptr},
      {},
      0};
  const Tensor device = blank(DType::f32, {300, 200});
  load_into({{"a", device}, {"b", host}}, path, options());
  expect_tensor(device, a);
  EXPECT_EQ(on_host, b.bytes);
}

TEST_P(LoadInto, NoByteIsWrittenBeforeTheStreamsWorkEnds) {
  if (GetParam() == Hardware::host) GTEST_SKIP() << "the host has no streams";
  for (const Route route : every_route) {
    const Tensor target = blank(DType::f64, {300, 200});
    LoadOptions chosen = options(route);
    load_into({{"a", target}}, path, chosen, false);  // starting up would outlast the stream's work
    chosen.stream = scribble_later(target.memory);
    load_into({{"a", target}}, path, chosen, false);
    finish_scribbling();
    expect_tensor(target, expected(a, {}, DType::f64));
  }
}

INSTANTIATE_TEST_SUITE_P(On, LoadInto, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
