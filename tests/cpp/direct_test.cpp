// The direct route, on a simulated node with a double of libcufile.
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <condition_variable>
#include <deque>
#include <set>

#include "engine/sizing.hpp"
#include "fake_cufile.hpp"
#include "packed_rig.hpp"

namespace headrace::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Key;

class Direct : public Rig {
 protected:
  Direct() {
    settings.direct = true;
    settings.cufile_library = folder.path() / "libcufile.so.0";
    fs::copy_file(fs::read_symlink("/proc/self/exe").parent_path() / "libfake_cufile.so",
                  settings.cufile_library);
    void* library = dlopen(settings.cufile_library.c_str(), RTLD_NOW);
    fake = reinterpret_cast<FakeCuFile* (*)()>(dlsym(library, "fake_cufile"))();
    fake->reveal = deferred.reveal_offset();
    root = folder.path() / "node";
    folder.write("node/proc/driver/nvidia-fs/stats", "");
    folder.write("node/dev/nvidia-fs0", "");
    folder.write("node/proc/modules", "");
    faults.is_cached = [](Extent) { return false; };
  }

  void TearDown() override {
    Rig::TearDown();
    EXPECT_EQ(fake->handles, 0);
    EXPECT_EQ(fake->buffers, 0);
    // Either can crash the real library.
    EXPECT_EQ(fake->level, 0);
    EXPECT_EQ(fake->stops, 0);
  }

  void mount_as(const std::string& type_and_options) {
    struct stat status{};
    ASSERT_EQ(stat(path.c_str(), &status), 0);
    folder.write("node/proc/self/mountinfo",
                 fmt::format("30 1 {}:{} / /data rw shared:1 - {}\n", major(status.st_dev),
                             minor(status.st_dev), type_and_options));
  }

  Report checked_load(const LoadOptions& chosen) {
    const Loaded loaded = load(path, chosen);
    expect_model(loaded, model);
    return loaded.report;
  }

  // A load takes the route `staged` and says why, and fails if `direct` is required.
  void expect_refused(const std::string& code, std::string_view cause) {
    const Report report = checked_load(options());
    EXPECT_THAT(report.routes, ElementsAre(Key(Route::staged)));
    EXPECT_THAT(codes(report.not_direct), Contains(code));
    const std::uint64_t allocated = deferred.usage().peak_allocated;
    EXPECT_TRUE(fails([&] { load(path, options(Route::direct)); }, ErrorKind::route, cause));
    EXPECT_EQ(deferred.usage().peak_allocated, allocated);
  }

  FakeCuFile* fake = nullptr;
  const TestModel model = even_model(6, MiB);
  const fs::path path = folder.write("model", serialise(model));
};

TEST_P(Direct, BytesCountAsDirectOnTheCountersEvidence) {
  const LoadOptions chosen = options();
  Report report = checked_load(chosen);
  EXPECT_GT(report.routes[Route::direct], 6 * MiB - 128 * KiB);
  checked_load(chosen);
  EXPECT_EQ(fake->driver_opens, 1);
  EXPECT_LE(fake->buffer_registrations, settings.queue_depth);
  EXPECT_EQ(fake->unregistered_bytes, settings.chunk_size) << "only the one trial";
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(fake->last_base.load()) % (64 * KiB), 0U);
  EXPECT_EQ(fake->unaligned_calls, 0);
  EXPECT_FALSE(fake->logs_here);
}

TEST_P(Direct, StatsGiveEachByteThatIsNotDirectItsReason) {
  faults.is_cached = [](Extent extent) { return extent.offset < MiB; };
  fake->first_posix_call = 20;
  Stats before = stats();
  Report report = checked_load(options());
  Stats after = stats();
  const auto rise = [&](const char* code) {
    return after.not_direct[code] - before.not_direct[code];
  };
  EXPECT_GT(report.routes[Route::direct], 0U);
  EXPECT_EQ(rise("in_page_cache"), report.routes[Route::cached]);
  EXPECT_GT(rise("cufile_fell_back"), 0U);
  EXPECT_EQ(rise("in_page_cache") + rise("cufile_fell_back") + rise("no_proof") +
                rise("small_range") + rise("ragged_ends"),
            report.bytes - report.routes[Route::direct]);
}

TEST_P(Direct, ServesSmallSlicedAndConvertedTensors) {
  TestModel mixed = mixed_model(random, 60);
  LoadOptions chosen = options(Route::direct);
  chosen.dtype = DType::f16;
  const fs::path file = folder.write("mixed", serialise(mixed));
  for (Stored& tensor : mixed) {
    const auto& slices = chosen.slices[tensor.info.name] = random_slices(random, tensor.info.shape);
    tensor = expected(tensor, slices, chosen.dtype);
  }
  Loaded loaded = load(file, chosen);
  expect_model(loaded, mixed);
  EXPECT_LE(loaded.report.bytes - loaded.report.routes[Route::direct], 2 * 4096U);
}

TEST_P(Direct, ServesPackedFilesBothWays) {
  const TestModel packable = packable_model(random, 20);
  const fs::path file = folder.path() / "packed";
  const LoadOptions chosen = options(Route::direct);
  SaveOptions packing{.require = Route::direct, .engine = chosen.engine, .codec = Codec::ans};
  Report saved = save(on_device(packable), file, packing);
  EXPECT_GT(saved.routes[Route::direct], saved.bytes * 9 / 10);
  Loaded loaded = load(file, chosen);
  expect_model(loaded, packable);
  EXPECT_GT(loaded.report.routes[Route::direct], saved.bytes * 9 / 10);
  EXPECT_THAT(loaded.report.decoded, ElementsAre(Key("gpu")));
  EXPECT_EQ(fake->unaligned_calls, 0);
  save(on_device(packable), file, {.engine = chosen.engine, .codec = Codec::zstd});
  EXPECT_TRUE(fails([&] { load(file, chosen); }, ErrorKind::route, "the CPU codes them"));
}

TEST_P(Direct, CachedPagesArePreferredUnlessItIsRequired) {
  faults.is_cached = nullptr;
  Report report = checked_load(options());
  EXPECT_THAT(report.routes, ElementsAre(Key(Route::cached)));
  EXPECT_THAT(codes(report.not_direct), Contains("in_page_cache"));
  EXPECT_EQ(fake->driver_opens, 0);
  report = checked_load(options(Route::direct));
  EXPECT_EQ(report.routes[Route::cached], fs::file_size(path) % 4096);
  EXPECT_THAT(codes(report.not_direct), ElementsAre("ragged_ends"));
}

TEST_P(Direct, CheapChecksDoNotOpenTheDriver) {
  mount_as("nfs4 host:/ rw,proto=tcp");
  expect_refused("unsupported_mount", "/data is on NFS without RDMA");
  mount_as("overlay overlay rw");
  expect_refused("unsupported_mount", "overlay");
  folder.write("node/etc/cufile.json", R"({"properties": {"force_compat_mode": true}} // why)");
  expect_refused("compat_forced", "force_compat_mode");
  folder.write("node/etc/cufile.json", "{\"properties\": ");
  expect_refused("bad_cufile_config", "cufile.json");
  fs::remove(root / "etc/cufile.json");
  settings.cufile_library += ".absent";
  expect_refused("no_cufile_library", "pip install");
  fs::remove(root / "proc/modules");
  expect_refused("no_module_list", "/proc/modules");
  fs::remove(root / "dev/nvidia-fs0");
  expect_refused("no_gds_device", "container");
  fs::remove_all(root / "proc/driver");
  expect_refused("no_gds_driver", "nvidia-fs");
  EXPECT_EQ(fake->driver_opens, 0);
}

TEST_P(Direct, P2pdmaAndRdmaNeedNoDriverOrLocalDrive) {
  fs::remove_all(root / "proc/driver");
  folder.write("node/etc/cufile.json",
               "\xef\xbb\xbf{\r\n// on\r\n\"properties\": {\"use_pci_p2pdma\": true}}");
  mount_as("nfs host:/ rw,proto=rdma");
  EXPECT_THAT(checked_load(options()).routes, Contains(Key(Route::direct)));
}

TEST_P(Direct, AMountThatFallsBackFromTheStartGetsNoByte) {
  fake->first_posix_call = 0;
  expect_refused("cufile_fell_back", "through host memory");
  EXPECT_EQ(fake->calls, 2) << "one trial for each engine";
}

TEST_P(Direct, AMountThatFallsBackHalfWayIsLeft) {
  settings.queue_depth = 1;
  fake->first_posix_call = 11;
  const LoadOptions chosen = options();
  Report report = checked_load(chosen);
  EXPECT_NEAR(static_cast<double>(report.routes[Route::direct]), 1280 * KiB, 4096);
  EXPECT_EQ(report.routes[Route::compat], 128 * KiB);
  EXPECT_THAT(codes(report.not_direct), Contains("cufile_fell_back"));
  report = checked_load(chosen);
  EXPECT_THAT(report.routes, ElementsAre(Key(Route::staged)));
  EXPECT_THAT(codes(report.not_direct), ElementsAre("cufile_fell_back"));
  EXPECT_EQ(fake->calls, 12);
}

TEST_P(Direct, AFallbackHalfWayRaisesWhereItIsRequired) {
  fake->first_posix_call = 11;
  EXPECT_TRUE(fails([&] { load(path, options(Route::direct)); }, ErrorKind::route, "cuFile"));
}

TEST_P(Direct, ARefusedRegistrationIsExplained) {
  fake->register_code = 5027;
  expect_refused("cufile_refused_file", "/run/udev");
}

TEST_P(Direct, MissingCountersAreNoProof) {
  fake->refuses_stats = true;
  expect_refused("no_proof", "1.15");
}

TEST_P(Direct, MixedCountersAreNoProof) {
  fake->counts_both = true;
  expect_refused("no_proof", "DMA alone");
}

TEST_P(Direct, TheLongerCountersOfLaterVersionsAreRead) {
  fake->version = 1190;
  EXPECT_THAT(checked_load(options()).routes, Contains(Key(Route::direct)));
}

TEST_P(Direct, CountersThatHaveMovedAgainAreNoProof) {
  fake->version = 2000;
  expect_refused("no_proof", "counters");
}

TEST_P(Direct, ForcedOnItReportsWhatHappened) {
  fs::remove_all(root);
  settings.force_cufile = true;
  fake->first_posix_call = 0;
  EXPECT_THAT(checked_load(options()).routes, ElementsAre(Key(Route::cached), Key(Route::compat)));
  fake->refuses_stats = true;
  EXPECT_THAT(checked_load(options()).routes,
              ElementsAre(Key(Route::cached), Key(Route::unconfirmed)));
}

TEST_P(Direct, ShortCountsAreContinued) {
  for (const std::size_t most : {20'000U, 3000U}) {
    fake->max_bytes = most;
    EXPECT_THAT(checked_load(options(Route::direct)).routes, Contains(Key(Route::direct)));
  }
}

TEST_P(Direct, ItsOwnErrorsGoByAnotherRouteAndTheDrivesAreRaised) {
  fake->first_failing_call = 9;
  fake->failure = 5030;
  EXPECT_THAT(codes(checked_load(options()).not_direct), Contains("cufile_failed"));
  fake->calls = 0;
  fake->failure = EIO;
  EXPECT_TRUE(fails([&] { load(path, options()); }, ErrorKind::storage, "Input/output"));
}

// At 50 GB/s, reads of 4 MiB that take 0.7 ms on a drive need 9 in flight; 24 leave a margin. The
// default sizes are scaled down here, and a read ends only once the pipeline is as full as it gets.
TEST_P(Direct, EightDrivesHaveAsManyReadsInFlightAsWhenStaged) {
  constexpr std::size_t drives = 8;
  constexpr std::size_t reads_each = 32;
  const node::Settings defaults;
  const std::uint64_t scale = defaults.chunk_size / settings.chunk_size;
  settings.queue_depth = defaults.queue_depth;
  settings.pinned_budget = defaults.pinned_budget / scale;
  settings.scratch_budget = defaults.scratch_budget / scale;
  // One of the host's slots is always on its way to the GPU.
  const std::size_t staged = engine::size_pipeline(defaults, {{}, 16, 16}, {}).slots - 1;

  const TestModel whole = even_model(drives, reads_each * settings.chunk_size);
  std::vector<fs::path> files;
  files.reserve(drives);
  for (const Stored& each : whole) files.push_back(folder.write(each.info.name, serialise({each})));
  faults.drive = [](const fs::path& file) { return fs::hash_value(file); };

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, int>> in_flight;  // descriptors and calls, the oldest first
  std::size_t most_reads = 0;
  std::size_t most_drives = 0;
  const auto patience = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  fake->before_move = [&](int fd, int call) {
    if (call == 0) return;  // the trial
    std::unique_lock lock(mutex);
    in_flight.emplace_back(fd, call);
    changed.notify_all();
    const auto may_end = [&] {
      const bool is_full =
          in_flight.size() >= staged && std::cmp_equal(fake->handles.load(), drives);
      return most_drives == drives || (is_full && in_flight.front().second == call) ||
             std::chrono::steady_clock::now() > patience;
    };
    while (!may_end()) changed.wait_for(lock, std::chrono::microseconds(700));
    std::set<int> busy;
    for (const auto& [descriptor, number] : in_flight) busy.insert(descriptor);
    most_reads = std::max(most_reads, in_flight.size());
    most_drives = std::max(most_drives, busy.size());
    std::erase(in_flight, std::pair(fd, call));
  };
  const Loaded loaded = load(files, options());
  fake->before_move = nullptr;
  expect_model(loaded, whole);
  EXPECT_GE(most_reads, staged);
  EXPECT_EQ(most_drives, drives);
}

TEST_P(Direct, DescriptorZeroSurvivesTheDriver) {
  const Descriptor before(dup(0));
  const Descriptor input(::open(path.c_str(), O_RDONLY));
  dup2(input.get(), 0);
  fake->closes_stdin = true;
  checked_load(options());
  EXPECT_EQ(fake->driver_opens, 1);
  EXPECT_EQ(fs::read_symlink("/proc/self/fd/0"), path);
  dup2(before.get(), 0);
}

TEST_P(Direct, AFullGpuGoesWithoutSlots) {
  deferred.set({.capacity = 6 * MiB + 100});
  EXPECT_THAT(codes(checked_load(options()).not_direct), Contains("no_gpu_scratch"));
}

TEST_P(Direct, WritesHaveAlignedBodiesAndUnalignedEnds) {
  const Bytes bytes = random_bytes(random, MiB);
  const fs::path out = folder.path() / "out/file";
  fs::create_directory(out.parent_path());
  const File file(out, OpenMode::create, options().engine);
  Report report = file.write(upload(bytes), 100, {.require = Route::direct}).result();
  EXPECT_EQ(report.routes[Route::direct], MiB - page_size());
  EXPECT_EQ(report.routes[Route::cached], page_size());
  EXPECT_TRUE(same_values(read_file(out), Bytes(100, '\0') + bytes));
  EXPECT_EQ(std::distance(fs::directory_iterator(out.parent_path()), {}), 1);
  EXPECT_EQ(fake->unaligned_calls, 0);
}

TEST_P(Direct, ARequiredWriteFailsBeforeAnyByteIsWritten) {
  fake->first_posix_call = 0;
  const File file(path, OpenMode::update, options().engine);
  const Region buffer = upload(Bytes(MiB, 'x'));
  EXPECT_TRUE(fails([&] { file.write(buffer, 0, {.require = Route::direct}).result(); },
                    ErrorKind::route, "host memory"));
  EXPECT_TRUE(same_values(read_file(path), serialise(model)));
}

TEST_P(Direct, ARegisteredBufferIsFilledInPlace) {
  const File file(path, OpenMode::read, options().engine);
  const Region buffer = device::allocate_for_dma(*open_device(MiB), MiB);
  auto registration = file.register_buffer(buffer);
  ASSERT_TRUE(registration);
  file.read(buffer.subrange(8192, 512 * KiB), 4096).result();
  EXPECT_EQ(fake->last_base, buffer.data);
  EXPECT_EQ(fake->buffer_registrations, 1);
  EXPECT_TRUE(same_values(download(buffer.subrange(8192, 512 * KiB)),
                          serialise(model).substr(4096, 512 * KiB)));
  registration.reset();
  EXPECT_EQ(fake->buffers, 0);
}

INSTANTIATE_TEST_SUITE_P(On, Direct, testing::Values(Hardware::deferred), hardware_name);

}  // namespace
}  // namespace headrace::test
