#include "storage/cufile/route_verifier.hpp"

#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

namespace headrace::storage::cufile {
namespace {

constexpr int per_gpu_level = 3;
constexpr int newest_known_version = 1200;

std::size_t offset_of_gpus(int version) { return sizeof(Level2) + (version >= 1190 ? 112 : 0); }

// cuFile copies its counters to shared memory whose key is the process id, and removes that only
// when they are stopped. Once it is marked, the kernel removes it, however the process ends.
void mark_shared_copy_for_removal() {
  shmid_ds status{};
  const int id = shmget(getpid(), 0, 0);
  if (id >= 0 && shmctl(id, IPC_STAT, &status) == 0 && status.shm_cpid == getpid()) {
    shmctl(id, IPC_RMID, nullptr);
  }
}

}  // namespace

// The level is raised only while a call is watched, since cuFile can crash at exit if it is left
// so. But the counters are never stopped: that unmaps memory which a thread of cuFile's writes to
// every millisecond, with no lock.
void RouteVerifier::start_counting() {
  const std::lock_guard lock(mutex_);
  if (watching_++ > 0 || calls_.cuFileGetStatsL3 == nullptr) return;
  if (version_ == 0) calls_.cuFileGetVersion(&version_);
  calls_.cuFileGetStatsLevel(&level_before_);
  // It does not start unless the level is set first.
  counting_ =
      calls_.cuFileSetStatsLevel(per_gpu_level).code == ok && calls_.cuFileStatsStart().code == ok;
  if (counting_ && !std::exchange(has_started_, true) && level_before_ == 0) {
    mark_shared_copy_for_removal();
  }
}

void RouteVerifier::stop_counting() {
  const std::lock_guard lock(mutex_);
  if (--watching_ > 0 || calls_.cuFileGetStatsL3 == nullptr) return;
  calls_.cuFileSetStatsLevel(level_before_);
}

std::optional<PathCounts> RouteVerifier::count(Direction direction) const {
  if (!counting_) return std::nullopt;
  std::vector<Level3> room(4);  // for the longer structure of any later version
  if (calls_.cuFileGetStatsL3(room.data()).code != ok) return std::nullopt;
  Gpus gpus{};
  std::memcpy(&gpus, &std::as_bytes(std::span(room))[offset_of_gpus(version_)], sizeof gpus);
  if (gpus.count > gpus.each.size()) return std::nullopt;
  PathCounts sum{};
  for (const GpuCounts& gpu : gpus.each) {
    const PathCounts& path = direction == Direction::read ? gpu.reads : gpu.writes;
    sum.bytes += path.bytes;
    sum.p2p += path.p2p;
    sum.nvfs += path.nvfs;
    sum.posix += path.posix;
  }
  return sum;
}

Route RouteVerifier::watch(Direction direction, const std::function<std::uint64_t()>& call) {
  start_counting();
  const auto before = count(direction);
  const std::uint64_t bytes = call();
  const auto after = count(direction);
  // If an unknown version has changed the counters' layout, their bytes will not add up.
  const bool readable = before && after &&
                        (version_ <= newest_known_version || after->bytes >= before->bytes + bytes);
  stop_counting();
  if (!readable) return Route::unconfirmed;
  const std::uint64_t dma_before = before->p2p + before->nvfs;
  const std::uint64_t dma_after = after->p2p + after->nvfs;
  if (dma_after > dma_before && after->posix == before->posix) return Route::direct;
  if (dma_after == dma_before && after->posix > before->posix) return Route::compat;
  return Route::unconfirmed;
}

}  // namespace headrace::storage::cufile
