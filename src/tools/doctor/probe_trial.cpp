// The trial: the probe steps that use the GPU and the path. They write nothing.
#include <sys/stat.h>

#include <deque>
#include <set>
#include <utility>

#include "device/gpu.hpp"
#include "engine/runtime.hpp"
#include "headrace/file.hpp"
#include "headrace/version.hpp"
#include "storage/cufile/library.hpp"
#include "tools/bench/measure.hpp"
#include "tools/doctor/probes.hpp"
#include "util/error.hpp"

namespace headrace::tools::doctor {
namespace {

constexpr std::uint64_t block = 4 * MiB;
constexpr unsigned depth = 16;
constexpr std::uint64_t min_measured_size = block * depth;

Engine trial_engine() { return Engine({.direct = true, .force_cufile = true, .trace = ""}); }

enum class Links : std::uint8_t { followed, skipped };

// Searches breadth first for the largest readable file, without leaving the mount.
class FileSearch {
 public:
  explicit FileSearch(dev_t drive) : drive_(drive) {
    for (const node::Mount& mount : node::read_mounts()) mount_points_.insert(mount.point);
  }

  void search(const fs::path& start, Links links) {
    const auto end = Clock::now() + std::chrono::seconds(1);
    const auto keep_searching = [&] { return size_ < 4 * min_measured_size && Clock::now() < end; };
    folders_.clear();
    for (consider(start, links); !folders_.empty() && keep_searching(); folders_.pop_front()) {
      std::error_code error;
      for (fs::directory_iterator entry(folders_.front(), error);
           !error && entry != fs::directory_iterator() && keep_searching();
           entry.increment(error)) {
        // Skip other mounts, because touching a dead one would hang.
        if (!mount_points_.contains(entry->path())) consider(entry->path(), links);
      }
    }
  }

  const fs::path& found() const { return found_; }
  const fs::path& link_elsewhere() const { return elsewhere_; }
  std::uint64_t size() const { return size_; }

 private:
  void consider(const fs::path& path, Links links) {
    struct stat status{};
    if (::lstat(path.c_str(), &status) != 0) return;
    if (S_ISLNK(status.st_mode) && links == Links::followed) {
      if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return;
      if (status.st_dev != drive_ && std::cmp_greater_equal(status.st_size, MiB)) elsewhere_ = path;
    }
    if (status.st_dev != drive_) return;
    if (S_ISDIR(status.st_mode)) folders_.push_back(path);
    const auto size = static_cast<std::uint64_t>(status.st_size);
    // Skip sparse files: a hole is not read from the drive, and a file on tape would be recalled.
    const bool is_dense = status.st_blocks * 512 >= status.st_size / 10 * 9;
    if (!S_ISREG(status.st_mode) || !is_dense || size <= size_) return;
    if (::access(path.c_str(), R_OK) != 0) return;
    found_ = path;
    size_ = size;
  }

  const dev_t drive_;
  std::deque<fs::path> folders_;
  std::set<fs::path> mount_points_;
  fs::path found_;
  fs::path elsewhere_;
  std::uint64_t size_ = 4 * KiB - 1;
};

}  // namespace

void find_gpu(TrialFacts& trial, int ordinal) {
  trial.gpus = gpu_count();
  trial.gpu = device::pci_address_of_gpu(ordinal);
}

void find_trial_file(TrialFacts& trial, const fs::path& path, const fs::path& mount_point) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) throw system_failure(path.string(), "examine", errno);
  FileSearch search(status.st_dev);
  search.search(path, Links::followed);
  trial.link_elsewhere = search.link_elsewhere();
  // If the user named a file of at least 1 MiB, the trial uses that file.
  const bool is_chosen = S_ISREG(status.st_mode) && search.size() >= MiB;
  if (!is_chosen && search.size() < min_measured_size && !mount_point.empty() &&
      mount_point != path) {
    search.search(mount_point, Links::skipped);
  }
  trial.file = search.found();
}

void measure_storage(TrialFacts& trial) {
  if (trial.file.empty()) return;
  const Engine engine = trial_engine();
  const auto store =
      Runtime::of(engine).open(storage::Location::local(trial.file), storage::Opening::read);
  const std::uint64_t size = store->traits().size;
  if (size < min_measured_size || store->uncached_refusal()) return;
  const bench::RandomMemory memory(block * depth);
  const bench::Workload reads{.block = block, .depth = depth, .size = size, .seconds = 0.5};
  trial.storage_rate = bench::measure_disk(*store, memory.bytes(), reads).rate();
}

void measure_copies(TrialFacts& trial, int ordinal) {
  if (trial.gpu.empty()) return;
  const auto device = device::open_gpu(ordinal, block);
  const bench::RandomMemory memory(4 * block);
  bench::DeviceLink link(*device, memory.bytes());
  trial.copy_rate = link.measure({.block = 4 * block, .depth = 4, .seconds = 0.2}).rate();
}

void load_cufile(TrialFacts& trial) {
  try {
    const storage::cufile::Calls& calls =
        storage::cufile::Library::find(node::resolve_settings({}).cufile_library).calls();
    int version = 0;
    if (calls.cuFileGetVersion != nullptr) calls.cuFileGetVersion(&version);
    trial.cufile_version = version;
  } catch (const RouteUnavailable& refusal) {
    trial.refusal = refusal.reason();
  }
}

void read_by_cufile(TrialFacts& trial, int ordinal) {
  if (trial.gpu.empty() || trial.file.empty() || !trial.cufile_version) return;
  const Engine engine = trial_engine();
  const File file(trial.file, OpenMode::read, engine);
  trial.bytes = std::min(MiB, align_down(file.size(), 4 * KiB));
  device::Device& device = Runtime::of(engine).pipeline(DeviceId::cuda(ordinal)).device();
  const Report report = file.read(device.allocate(trial.bytes), 0).result();
  if (!report.routes.empty()) trial.route = to_string(report.routes.rbegin()->first);
  if (!report.not_direct.empty()) trial.refusal = report.not_direct.front();
}

}  // namespace headrace::tools::doctor
