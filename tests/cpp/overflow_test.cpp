// A finite value that does not fit the dtype of its target is an error.
#include <cstring>

#include "packed_rig.hpp"

namespace headrace::test {
namespace {

class Overflow : public PackedRig {
 protected:
  static constexpr std::uint64_t count = 100'000;

  // Zeros, and then this value.
  static Stored ending_in(const std::string& name, float last) {
    Stored tensor{{name, DType::f32, {count}}, Bytes(4 * count, '\0')};
    std::memcpy(&tensor.bytes[4 * (count - 1)], &last, sizeof last);
    return tensor;
  }

  Tensor halves(std::int64_t stride = 2) {
    return {DType::f16, {count}, upload(Bytes(4 * count, '.')), {stride}, 0};
  }
};

TEST_P(Overflow, LoadIntoNamesTheTensorOnEveryRoute) {
  const TestModel tensors{ending_in("fits", 65504), ending_in("large", -65520)};
  const fs::path plain = folder.write("plain", serialise(tensors));
  pack(tensors);
  for (const std::int64_t stride : {2, 4}) {
    const std::map<std::string, Tensor> targets{{"fits", halves()}, {"large", halves(stride)}};
    for (const Route route : every_route) {
      EXPECT_TRUE(fails([&] { load_into(targets, plain, options(route)); }, ErrorKind::mismatch,
                        "'large' is F32, and holds a value that overflows F16"));
    }
    LoadOptions with_dtype = options();
    with_dtype.dtype = DType::f16;  // which does not apply to load_into
    EXPECT_TRUE(
        fails([&] { load_into(targets, plain, with_dtype); }, ErrorKind::mismatch, "'large'"));
    EXPECT_TRUE(
        fails([&] { load_into(targets, path, options()); }, ErrorKind::mismatch, "'large'"));
  }
}

TEST_P(Overflow, AFailureDoesNotCarryOverToTheNextLoad) {
  const fs::path plain =
      folder.write("plain", serialise({ending_in("fits", 1), ending_in("large", 1e6)}));
  const LoadOptions shared = options();
  const Tensor target = halves();
  EXPECT_TRUE(fails([&] { load_into({{"large", target}}, plain, shared, false); },
                    ErrorKind::mismatch, "overflows"));
  EXPECT_EQ(load_into({{"fits", target}}, plain, shared, false).bytes, 2 * count);
}

TEST_P(Overflow, ARestoreWritesNoTarget) {
  const Checkpoints run(folder.path() / "run");
  run.save(1, on_device({ending_in("large", 1e6)}), {.engine = options().engine}).result();
  const Tensor target = halves();
  EXPECT_TRUE(fails([&] { run.restore({{"large", target}}, std::nullopt, options()); },
                    ErrorKind::mismatch, "overflows F16"));
  EXPECT_TRUE(same_values(download(target.memory), Bytes(4 * count, '.')));
}

INSTANTIATE_TEST_SUITE_P(On, Overflow, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
