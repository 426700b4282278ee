#include <future>

#include "rig.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;

class FileApi : public Rig {
 protected:
  File open_file(OpenMode mode = OpenMode::read) { return File(path, mode, options().engine); }

  const Bytes content = random_bytes(random, 3 * MiB + 77);
  const fs::path path = folder.write("file", content);
};

TEST_P(FileApi, ReadsAnyRangeByEveryRouteAndTouchesNothingElse) {
  faults.short_reads = true;
  const File file = open_file();
  for (int round = 0; round < 30; ++round) {
    const std::uint64_t offset = pick(random, 0, content.size() + 10);
    const std::uint64_t size = pick(random, 0, 1U << pick(random, 0, 21));
    const Region buffer = upload(Bytes(size + 10, 'x'));
    FileTransfer transfer = file.read(
        buffer.subrange(3, size), offset,
        {.require = every_route.at(static_cast<std::size_t>(round % 3)), .will_wait = round > 14});
    const Bytes part = content.substr(std::min(offset, content.size()), size);
    EXPECT_EQ(transfer.result().bytes, part.size());
    EXPECT_THAT(transfer.counts(), ElementsAre(part.size()));
    EXPECT_TRUE(same_values(download(buffer), "xxx" + part + Bytes(size + 7 - part.size(), 'x')));
  }
}

TEST_P(FileApi, ASmallReadSeesThatTheFileHasShrunkOrGrown) {
  faults.is_cached = [](Extent) { return true; };
  const File file = open_file();
  for (const std::optional<Route> route : {std::optional(Route::cached), std::optional<Route>()}) {
    for (std::size_t round = 0; round < 8; ++round) {
      const Bytes stored = content.substr(0, std::array{9000U, 5000U, 9000U, 100U}.at(round % 4));
      folder.write("file", stored);
      const Region buffer = upload(Bytes(4096, 'x'));
      FileTransfer transfer = file.read(buffer, 4096, {.require = route});
      const Bytes part = stored.substr(std::min<std::size_t>(4096, stored.size()), 4096);
      EXPECT_EQ(transfer.result().bytes, part.size());
      EXPECT_THAT(transfer.counts(), ElementsAre(part.size()));
      EXPECT_TRUE(same_values(download(buffer), part + Bytes(4096 - part.size(), 'x')));
      for (std::size_t i = 0; i < 64; ++i) file.read(buffer.subrange(0, 9), 0).result();
    }
  }
}

TEST_P(FileApi, EachSmallReadTakesTheRouteThatSuitsItsOwnBytes) {
  faults.is_cached = [](Extent extent) { return extent.end() <= MiB; };
  const File file = open_file();
  const Region buffer = upload(Bytes(4096, 'x'));
  for (int round = 0; round < 100; ++round) {
    EXPECT_TRUE(file.read(buffer, 0).result().routes.contains(Route::cached));
    EXPECT_TRUE(file.read(buffer, 2 * MiB).result().routes.contains(Route::staged));
  }
}

TEST_P(FileApi, ReadvTakesRangesInAnyOrderThatOverlapOrPassTheEnd) {
  const File file = open_file();
  for (const Route route : every_route) {
    const Region buffer = upload(Bytes(2'100'000, 'x'));
    std::vector<FileRange> ranges;
    Bytes wanted;
    for (std::uint64_t i = 0; i < 700; ++i) {
      const std::uint64_t offset = i == 5 ? content.size() - 9 : pick(random, 0, 30) * 100'001;
      ranges.push_back({buffer.subrange(i * 3000, pick(random, 10, 3000)), offset});
      wanted += content.substr(offset, ranges.back().buffer.size);
      wanted.resize((i + 1) * 3000, 'x');
    }
    FileTransfer transfer = file.readv(ranges, {.require = route});
    transfer.result();
    EXPECT_EQ(transfer.counts()[5], 9U);
    EXPECT_TRUE(same_values(download(buffer), wanted));
  }
}

TEST_P(FileApi, NearRangesShareAReadAndFarOnesSkipWhatLiesBetween) {
  const Region buffer = upload(Bytes(300, 'x'));
  const std::vector<FileRange> ranges{{buffer.subrange(0, 100), 2 * MiB},
                                      {buffer.subrange(100, 100), 1000},
                                      {buffer.subrange(200, 100), 0}};
  EXPECT_EQ(open_file().readv(ranges, {.require = Route::staged}).result().storage_bytes, 8192U);
}

TEST_P(FileApi, WritesAnyRangeAndLeavesItsNeighbours) {
  faults.short_reads = true;
  const File file = open_file(OpenMode::update);
  Bytes wanted = content;
  for (int round = 0; round < 30; ++round) {
    const std::uint64_t offset = pick(random, 0, wanted.size() + 5000);
    const Bytes bytes = random_bytes(random, pick(random, 1, 1U << pick(random, 0, 20)));
    const Region buffer = upload("x" + bytes).subrange(1, bytes.size());
    const TransferOptions how{.require = round % 2 == 0 ? Route::staged : Route::cached,
                              .will_wait = round > 14};
    EXPECT_EQ(file.write(buffer, offset, how).result().bytes, bytes.size());
    wanted.resize(std::max(wanted.size(), offset + bytes.size()));
    wanted.replace(offset, bytes.size(), bytes);
    ASSERT_EQ(file.size(), wanted.size());
  }
  file.sync();
  EXPECT_TRUE(same_values(read_file(path), wanted));
}

TEST_P(FileApi, UnalignedNeighboursWrittenAtOnceDoNotHarmEachOther) {
  const File file = open_file(OpenMode::create);
  const Region buffer = upload(content);
  constexpr std::uint64_t each = 70'001;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (std::uint64_t first = 0; first < 4; ++first) {
    threads.emplace_back([&, first] {
      for (std::uint64_t at = first * each; at < content.size(); at += 4 * each) {
        file.write(buffer.subrange(at, std::min(each, content.size() - at)), at).result();
      }
    });
  }
  threads.clear();
  EXPECT_TRUE(same_values(read_file(path), content));
}

TEST_P(FileApi, ALargeWriteGoesPastTheCacheButForItsEnds) {
  const File file = open_file(OpenMode::create);
  Report report = file.write(upload(content), 100).result();
  EXPECT_GT(report.routes[Route::staged], content.size() - 80 * KiB);
  EXPECT_LE(cached_bytes(path), 80 * KiB);
  const Region back = upload(Bytes(content.size(), 'x'));
  file.read(back, 100).result();
  EXPECT_TRUE(same_values(download(back), content));
}

TEST_P(FileApi, WritevLeavesItsGapsAndRefusesOverlaps) {
  const File file = open_file(OpenMode::update);
  const Region buffer = upload(Bytes(9000, 'y'));
  std::vector<FileRange> ranges;
  Bytes wanted = content;
  for (std::uint64_t i = 200; i-- > 0;) {
    ranges.push_back({buffer, i * 9001});
    wanted.replace(i * 9001, 9000, 9000, 'y');
  }
  file.writev(ranges, {.require = Route::staged}).result();
  EXPECT_TRUE(same_values(read_file(path), wanted));
  ranges[0].offset = 8999;
  EXPECT_TRUE(fails([&] { file.writev(ranges).result(); }, ErrorKind::argument, "overlap"));
  EXPECT_TRUE(fails([&] { open_file().write(buffer, 0).result(); }, ErrorKind::argument, "only"));
}

TEST_P(FileApi, ReachesPastFourGibibytes) {
  const File file = open_file(OpenMode::create);
  constexpr std::uint64_t offset = 4096 * MiB - 12345;
  file.write(upload(content), offset).result();
  const Region back = upload(Bytes(content.size() + 5, 'x'));
  EXPECT_EQ(file.read(back, offset).result().bytes, content.size());
  EXPECT_TRUE(same_values(download(back), content + "xxxxx"));
}

TEST_P(FileApi, AFullDriveIsAnErrorAndTheFileStaysUsable) {
  const File file = open_file(OpenMode::create);
  const Region buffer = upload(content);
  faults.uncached_errno = ENOSPC;
  FileTransfer transfer = file.write(buffer, 0);
  EXPECT_TRUE(fails([&] { transfer.result(); }, ErrorKind::storage, "No space"));
  EXPECT_TRUE(transfer.done());
  file.write(buffer, 0, {.require = Route::cached}).result();
  EXPECT_TRUE(same_values(read_file(path), content));
}

TEST_P(FileApi, FewWorkersWriteOneFilesPagesAtOnce) {
  std::atomic<int> writing = 0;
  faults.before_write = [&](const storage::StoreTraits&, Extent) {
    EXPECT_LE(++writing, 2);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    --writing;
  };
  {
    const FileTransfer unwaited =
        open_file(OpenMode::create).write(upload(content), 0, {.require = Route::cached});
  }
  EXPECT_TRUE(same_values(read_file(path), content));
}

TEST_P(FileApi, AThreadThatBlocksOnASmallReadRunsItsChunks) {
  std::atomic<bool> has_read = false;
  faults.before_read = [&, caller = std::this_thread::get_id()](const storage::StoreTraits&, Extent,
                                                                bool) {
    if (std::this_thread::get_id() == caller) has_read = true;
  };
  const Region buffer = upload(Bytes(content.size(), 'x'));
  open_file().read(buffer, 0, {.require = Route::cached, .will_wait = true}).result();
  EXPECT_TRUE(has_read);
  EXPECT_TRUE(same_values(download(buffer), content));
}

TEST_P(FileApi, WorkersFinishASmallReadWhoseCallerNeverWaits) {
  const File file = open_file();
  for (const std::uint64_t size : {std::uint64_t{100}, 128 * KiB, MiB}) {
    for (const Route route : every_route) {
      const Region buffer = upload(Bytes(size, 'x'));
      // The destructor only drains, so this would hang if no worker were woken.
      static_cast<void>(file.read(buffer, 0, {.require = route, .will_wait = true}));
      EXPECT_TRUE(same_values(download(buffer), content.substr(0, size)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, FileApi, testing::ValuesIn(every_hardware), hardware_name);

class FileStreams : public FileApi {};

TEST_P(FileStreams, ATransferWaitsForItsStreamAndForNoOther) {
  const File file = open_file(OpenMode::update);
  const Region late = upload(Bytes(5000, 'x'));
  const Region early = upload(Bytes(5000, 'x'));
  Stream stream = scribble_later(late);
  FileTransfer write = file.write(late.subrange(0, 100), 9000, {.stream = stream});
  FileTransfer read = file.read(late.subrange(100, 4900), 0, {.stream = stream});
  file.read(early, 0, {.stream = std::nullopt}).result();
  read.result();
  write.result();
  finish_scribbling();
  EXPECT_TRUE(same_values(download(late), Bytes(100, '\xee') + content.substr(0, 4900)));
  EXPECT_EQ(read_file(path).substr(9000, 100), Bytes(100, '\xee'));
}

TEST_P(FileStreams, ASmallReadThatMustWaitStopsAtTheEndOfAFileThatHasShrunk) {
  const File file = open_file();
  fs::resize_file(path, 100);
  const Region buffer = upload(Bytes(5000, 'x'));
  FileTransfer read =
      file.read(buffer, 0, {.stream = scribble_later(buffer), .require = Route::cached});
  EXPECT_EQ(read.result().bytes, 100U);
  finish_scribbling();
  EXPECT_TRUE(same_values(download(buffer), content.substr(0, 100) + Bytes(4900, '\xee')));
}

TEST_P(FileStreams, CancellingDoesNotWaitForTheStreamAndMovesNothing) {
  const Region buffer = upload(content);
  hold_stream();
  {
    FileTransfer transfer =
        open_file(OpenMode::create)
            .write(buffer, 0, {.stream = scribble_later(buffer), .require = Route::cached});
    EXPECT_FALSE(transfer.done());
    transfer.cancel();
    EXPECT_TRUE(fails([&] { transfer.result(); }, ErrorKind::storage, "cancelled"));
  }
  finish_scribbling();
  EXPECT_EQ(fs::file_size(path), 0U);
}

INSTANTIATE_TEST_SUITE_P(On, FileStreams, testing::Values(Hardware::deferred, Hardware::gpu),
                         hardware_name);

}  // namespace
}  // namespace headrace::test
