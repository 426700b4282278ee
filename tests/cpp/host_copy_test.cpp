// Copies between pageable host memory and a device.
#include "engine/host_copy.hpp"

#include <gtest/gtest.h>

#include "rig.hpp"

namespace headrace::test {
namespace {

using HostCopies = Rig;

engine::DenseElements elements_of(Bytes& bytes, std::size_t offset = 0) {
  return {reinterpret_cast<std::byte*>(&bytes[offset])};
}

TEST_P(HostCopies, BytesArriveInBothDirectionsAtAnyAlignment) {
  const Engine engine = *options().engine;
  for (const std::size_t size : {std::size_t{1}, 300 * KiB + 7, 33 * MiB + 1}) {
    Bytes source = random_bytes(random, size + 3);
    const Bytes wanted(source.begin() + 3, source.end());
    const Region region = upload(Bytes(size, 0));
    engine::HostCopy copy{
        Direction::read, elements_of(source, 3), {region.data}, size, device_id()};
    EXPECT_EQ(engine::copy_with_host(Runtime::of(engine), copy).routes.at(Route::cached), size);
    EXPECT_TRUE(download(region) == wanted);

    Bytes back(size, 0);
    copy.direction = Direction::write;
    copy.host = elements_of(back);
    engine::copy_with_host(Runtime::of(engine), copy);
    EXPECT_TRUE(back == wanted);
  }
}

TEST_P(HostCopies, ACopyFollowsTheWorkOnItsStream) {
  if (device_id().is_host()) GTEST_SKIP() << "the host has no streams";
  const Engine engine = *options().engine;
  Bytes source = random_bytes(random, MiB);
  const Region region = upload(Bytes(MiB, 0));
  engine::copy_with_host(Runtime::of(engine), {Direction::read,
                                               elements_of(source),
                                               {region.data},
                                               MiB,
                                               device_id(),
                                               scribble_later(region)});
  finish_scribbling();
  EXPECT_TRUE(download(region) == source);
}

INSTANTIATE_TEST_SUITE_P(, HostCopies, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
