// What every Device must do.
#include <fcntl.h>

#include "rig.hpp"
#include "util/crc32c.hpp"

// So that a request that is too large fails under the sanitizers as it does without them.
// NOLINTBEGIN(*-reserved-identifier, cert-dcl*, readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "allocator_may_return_null=1";
}
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "allocator_may_return_null=1";
}
// NOLINTEND(*-reserved-identifier, cert-dcl*, readability-identifier-naming)

namespace headrace::test {
namespace {

class DeviceConformance : public Rig {
 protected:
  static constexpr std::uint64_t slot_bytes = 2 * MiB;
  // The file offset at which the slot is pretended to start.
  static constexpr std::uint64_t base = 12345;

  void SetUp() override {
    Rig::SetUp();
    if (IsSkipped() || HasFailure()) return;
    device = open_device(slot_bytes);
    pin_ = device->pin({slot_.bytes()});
  }

  void deliver(const Bytes& source, const std::vector<device::Piece>& pieces) {
    std::memcpy(slot_.bytes().data(), source.data(), source.size());
    if (const auto fence = device->deliver({slot_.bytes().first(source.size()), base}, {pieces},
                                           device::CopyMode::async))
      fence->wait();
  }

  static device::Piece copy_of(std::uint64_t offset, std::byte* target, std::uint64_t size) {
    return {.origin = base + offset, .target = target, .count = size};
  }

  std::unique_ptr<device::Device> device;

 private:
  Mapping slot_{slot_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS};
  std::unique_ptr<device::Pin> pin_;
};

TEST_P(DeviceConformance, AllocatesAlignedMemoryThatOutlivesIt) {
  auto other = open_device(slot_bytes);
  const Region region = other->allocate(1000);
  EXPECT_THROW(other->allocate(std::uint64_t{1} << 60U), std::bad_alloc);
  EXPECT_GT(other->free_bytes(), 0U);
  other.reset();
  EXPECT_EQ(region.device, device_id());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(region.data) % 64, 0U);
  const Bytes source = random_bytes(random, 1000);
  deliver(source, {copy_of(0, region.data, 1000)});
  EXPECT_TRUE(same_values(download(region), source));
}

TEST_P(DeviceConformance, ScattersAtAnyAlignmentAndTouchesNothingElse) {
  for (const std::uint64_t longest : {9U, 3000U, 900'000U}) {
    const Bytes source = random_bytes(random, slot_bytes);
    Bytes wanted = random_bytes(random, slot_bytes + 5000);
    const Region target = upload(wanted);
    std::vector<device::Piece> pieces;
    for (std::uint64_t from = 1, to = 3; pieces.size() < 500 && from + longest < slot_bytes;) {
      const std::uint64_t size = pick(random, 1, longest);
      pieces.push_back(copy_of(from, target.data + to, size));
      wanted.replace(to, size, source, from, size);
      from += size + pick(random, 0, 8);
      to += size + pick(random, 0, 8);
    }
    deliver(source, pieces);
    EXPECT_TRUE(same_values(download(target), wanted));
  }
}

TEST_P(DeviceConformance, ScattersShortRowsOfWideElements) {
  const Bytes source = random_bytes(random, 6400);
  for (const DType dtype : {DType::f16, DType::f32, DType::i64}) {
    const Region target = upload(Bytes(source.size(), 'x'));
    std::vector<device::Piece> rows;
    for (std::uint64_t at = 0; at < source.size(); at += 800) {
      rows.push_back(
          {base + at, target.data + at, {dtype, dtype, nullptr}, 0, 800 / device::width_of(dtype)});
    }
    deliver(source, rows);
    EXPECT_TRUE(same_values(download(target), source));
  }
}

TEST_P(DeviceConformance, SumsRunsOfAnyLengthAndAlignment) {
  const Bytes source = random_bytes(random, 100'000);
  const Region memory = upload(source);
  std::vector<device::Segment> segments{{0, device::Segment::longest, 0},
                                        {0, device::Segment::longest, 3}};
  for (std::uint32_t i = 0; i < 600; ++i) {
    const std::uint64_t size = i < 48 ? i / 4 + 1 : pick(random, 1, 1U << pick(random, 8, 16));
    segments.push_back({0, static_cast<std::uint32_t>(size), pick(random, 0, 999) * 4 + i % 4});
  }
  if (const auto fence = device->sum({{{copy_of(0, memory.data, memory.size)}}, segments}))
    fence->wait();
  for (const auto& [piece, size, skip, remainder] : segments) {
    ASSERT_EQ(remainder, crc_remainder(std::as_bytes(std::span(source)).subspan(skip, size)))
        << size << " bytes at " << skip;
  }
}

TEST_P(DeviceConformance, ConvertsBetweenAllFloatingPointTypes) {
  std::vector<DType> sources;
  for (unsigned i = 0; i <= static_cast<unsigned>(DType::c64); ++i) {
    if (device::is_cast_source(static_cast<DType>(i))) sources.push_back(static_cast<DType>(i));
  }
  ASSERT_EQ(sources.size(), 9U);
  for (const DType from : sources) {
    for (const DType to : sources) {
      if (from == to || !device::is_cast_target(to)) continue;
      const Stored stored = random_tensor(random, {"t", from, {4099}});
      const Stored wanted = expected(stored, {}, to);
      const std::uint64_t skew = random() % 2;
      const Region target =
          upload(Bytes(skew + wanted.bytes.size(), '\0')).subrange(skew, wanted.bytes.size());
      deliver("x" + stored.bytes, {{base + 1, target.data, {from, to, nullptr}, 0, 4099}});
      EXPECT_TRUE(same_values(download(target), wanted.bytes, to))
          << to_string(from) << " to " << to_string(to);
    }
  }
}

TEST_P(DeviceConformance, GathersPartOfABoxIntoABackwardTarget) {
  const Bytes source = random_bytes(random, 4000);
  Bytes wanted(4000, '\0');
  const Region target = upload(wanted);
  std::vector<device::Piece> pieces;
  device::append_box(pieces, {base, target.data + 3000, {DType::i32, DType::i32, nullptr}},
                     {{10, 400, -4}, {30, 8, -40}});
  pieces.at(0).first = 45;
  pieces.at(0).count = 200;
  for (std::size_t i = 45; i < 245; ++i)
    wanted.replace(3000 - i / 30 * 4 - i % 30 * 40, 4, source, i / 30 * 400 + i % 30 * 8, 4);
  deliver(source, pieces);
  EXPECT_TRUE(same_values(download(target), wanted));
}

TEST_P(DeviceConformance, DeliversFromAMappedFile) {
  const Bytes source = random_bytes(random, 3 * slot_bytes);
  const Descriptor file(::open(folder.write("file", source).c_str(), O_RDONLY));
  const Mapping window(source.size(), PROT_READ, MAP_SHARED, file.get());
  const device::BufferView view{window.bytes(), base, true};
  const Region target = device->allocate(source.size() - 1);
  const auto pin = device->pin(view);
  if (const auto fence = device->deliver(view, {{{copy_of(1, target.data, target.size)}}},
                                         device::CopyMode::async))
    fence->wait();
  EXPECT_TRUE(same_values(download(target), source.substr(1)));
}

// So many deferred deliveries that the later ones share batches.
class Batches : public DeviceConformance {
 protected:
  static constexpr std::uint64_t count = 45;

  void SetUp() override {
    DeviceConformance::SetUp();
    if (IsSkipped() || HasFailure()) return;
    source = random_bytes(random, count * MiB);
    std::memcpy(slots_.bytes().data(), source.data(), source.size());
    slots_pin_ = device->pin({slots_.bytes()});
    target = upload(Bytes(source.size(), 'x'));
  }

  std::unique_ptr<device::Fence> put_off(std::uint64_t i, std::byte* to,
                                         std::span<device::Segment> segments = {}) {
    const std::array pieces{copy_of(0, to, 777), copy_of(777, to + 777, MiB - 777)};
    return device->deliver({slots_.bytes().subspan(i * MiB, MiB), base}, {pieces, segments},
                           device::CopyMode::batched);
  }

  Bytes source;
  Region target;

 private:
  Mapping slots_{count * MiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS};
  std::unique_ptr<device::Pin> slots_pin_;
};

TEST_P(Batches, ArriveAndAreSummedInWhateverOrderTheyAreAwaited) {
  std::vector<device::Segment> segments(count, {1, 5000, 123});
  std::vector<std::unique_ptr<device::Fence>> fences(count);
  for (std::uint64_t i = 0; i < count; ++i)
    fences[i] = put_off(i, target.data + i * MiB, std::span(segments).subspan(i, i % 2));
  for (std::uint64_t i = count; i-- > 0;) {
    if (fences[i]) fences[i]->wait();
    const auto summed = std::as_bytes(std::span(source)).subspan(i * MiB + 900, 5000);
    EXPECT_EQ(segments[i].remainder, i % 2 == 1 ? crc_remainder(summed) : 0) << i;
  }
  EXPECT_TRUE(same_values(download(target), source));
}

TEST_P(Batches, FailOnlyTheDeliveryThatOverrunsItsTarget) {
  if (GetParam() != Hardware::gpu) GTEST_SKIP() << "only a GPU's driver checks addresses";
  constexpr std::uint64_t bad = 27;
  std::vector<std::unique_ptr<device::Fence>> fences(count);
  for (std::uint64_t i = 0; i < count; ++i)
    fences[i] = put_off(i, target.data + (i == bad ? target.size - 1000 : i * MiB));
  EXPECT_THROW(fences[bad]->wait(), Error);
  for (std::uint64_t i = 0; i < count; ++i) {
    if (i != bad) fences[i]->wait();
  }
  source.replace(bad * MiB, MiB, MiB, 'x');
  const std::uint64_t sure = source.size() - 1000;
  EXPECT_TRUE(same_values(download(target).substr(0, sure), source.substr(0, sure)));
}

TEST_P(DeviceConformance, WaitsForTheCallersStream) {
  if (GetParam() == Hardware::host) GTEST_SKIP() << "the host has no streams";
  const Bytes source = random_bytes(random, 100'000);
  const Region target = device->allocate(source.size());
  hold_stream();
  Stream stream = scribble_later(target);
  std::promise<void> ready;
  EXPECT_FALSE(device->is_idle(stream));
  device->after(stream, [&] { ready.set_value(); });
  finish_scribbling();
  ready.get_future().wait();
  deliver(source, {copy_of(0, target.data, target.size)});
  EXPECT_TRUE(same_values(download(target), source));
}

TEST_P(DeviceConformance, CollectsIntoItsOwnMemoryAndDeliversFromThere) {
  const Bytes source = random_bytes(random, 100'000);
  const Region from = upload(source);
  const Region slot = device->allocate(source.size());
  const device::BufferView view{{slot.data, slot.size}, base, false, true};
  for (const device::CopyMode mode : {device::CopyMode::async, device::CopyMode::blocking}) {
    const Region to = upload(Bytes(source.size(), 'x'));
    if (const auto fence = device->collect(view, {{{copy_of(0, from.data, from.size)}}}, mode))
      fence->wait();
    std::vector<device::Piece> pieces;
    for (std::uint64_t at = 0; at < to.size; at += 5000)
      pieces.push_back(copy_of(at, to.data + at, 5000));
    if (const auto fence = device->deliver(view, {pieces}, mode)) fence->wait();
    EXPECT_TRUE(same_values(download(to), source));
  }
}

INSTANTIATE_TEST_SUITE_P(On, DeviceConformance, testing::ValuesIn(every_hardware), hardware_name);
INSTANTIATE_TEST_SUITE_P(On, Batches, testing::ValuesIn(every_hardware), hardware_name);

}  // namespace
}  // namespace headrace::test
