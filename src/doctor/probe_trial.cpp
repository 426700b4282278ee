// The steps that use the GPU and the path. They only read.
#include <sys/stat.h>

#include <deque>
#include <set>
#include <utility>

#include "fail.hpp"
#include "gpu.hpp"
#include "headrace/file.hpp"
#include "headrace/version.hpp"
#include "hops.hpp"
#include "library.hpp"
#include "probes.hpp"
#include "runtime.hpp"

namespace headrace::checkup {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t block = 4 * MiB;
constexpr unsigned depth = 16;
constexpr std::uint64_t least_to_measure = block * depth;

Engine trial_engine() { return Engine({.direct = true, .force_cufile = true, .trace = ""}); }

enum class Links : std::uint8_t { followed, skipped };

// Looks for the largest file that can be read, breadth first, and without leaving the mount.
class FileSearch {
 public:
  explicit FileSearch(dev_t drive) : drive_(drive) {
    for (const Mount& mount : read_mounts()) mount_points_.insert(mount.point);
  }

  void search(const fs::path& start, Links links) {
    const auto end = Clock::now() + std::chrono::seconds(1);
    const auto goes_on = [&] { return size_ < 4 * least_to_measure && Clock::now() < end; };
    folders_.clear();
    for (consider(start, links); !folders_.empty() && goes_on(); folders_.pop_front()) {
      std::error_code error;
      for (fs::directory_iterator entry(folders_.front(), error);
           !error && entry != fs::directory_iterator() && goes_on(); entry.increment(error)) {
        // Another mount may be dead, and would not answer.
        if (!mount_points_.contains(entry->path())) consider(entry->path(), links);
      }
    }
  }

  const fs::path& found() const { return found_; }
  const fs::path& link_elsewhere() const { return elsewhere_; }
  std::uint64_t size() const { return size_; }

 private:
  void consider(const fs::path& path, Links links) {
    struct stat facts{};
    if (::lstat(path.c_str(), &facts) != 0) return;
    if (S_ISLNK(facts.st_mode) && links == Links::followed) {
      if (::stat(path.c_str(), &facts) != 0 || !S_ISREG(facts.st_mode)) return;
      if (facts.st_dev != drive_ && std::cmp_greater_equal(facts.st_size, MiB)) elsewhere_ = path;
    }
    if (facts.st_dev != drive_) return;
    if (S_ISDIR(facts.st_mode)) folders_.push_back(path);
    const auto size = static_cast<std::uint64_t>(facts.st_size);
    // A hole is read from no drive, and a file that has gone to tape would be fetched back.
    const bool is_dense = facts.st_blocks * 512 >= facts.st_size / 10 * 9;
    if (!S_ISREG(facts.st_mode) || !is_dense || size <= size_) return;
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

void find_gpu(Trial& trial, int ordinal) {
  trial.gpus = gpu_count();
  trial.gpu = pci_address_of_gpu(ordinal);
}

void find_trial_file(Trial& trial, const fs::path& path, const fs::path& mount_point) {
  struct stat facts{};
  if (::stat(path.c_str(), &facts) != 0) throw system_failure(path.string(), "examine", errno);
  FileSearch search(facts.st_dev);
  search.search(path, Links::followed);
  trial.link_elsewhere = search.link_elsewhere();
  // A file that was named is the one to try, if it can be.
  const bool is_chosen = S_ISREG(facts.st_mode) && search.size() >= MiB;
  if (!is_chosen && search.size() < least_to_measure && !mount_point.empty() &&
      mount_point != path) {
    search.search(mount_point, Links::skipped);
  }
  trial.file = search.found();
}

void measure_storage(Trial& trial) {
  if (trial.file.empty()) return;
  const Engine engine = trial_engine();
  const auto store = Runtime::of(engine).open(trial.file, Opening::read);
  const std::uint64_t size = store->traits().size;
  if (size < least_to_measure || store->uncached_refusal()) return;
  const bench::RandomMemory memory(block * depth);
  const bench::Workload reads{.block = block, .depth = depth, .size = size, .seconds = 0.5};
  trial.storage_rate = bench::measure_disk(*store, memory.bytes(), reads, nullptr).rate();
}

void measure_copies(Trial& trial, int ordinal) {
  if (trial.gpu.empty()) return;
  const auto device = open_gpu(ordinal, block);
  const bench::RandomMemory memory(4 * block);
  bench::Link link(*device, memory.bytes());
  trial.copy_rate = link.measure({.block = 4 * block, .depth = 4, .seconds = 0.2}, nullptr).rate();
}

void load_cufile(Trial& trial) {
  try {
    const cufile::Calls& calls = cufile::Library::find(resolve({}).cufile_library).calls();
    int version = 0;
    if (calls.cuFileGetVersion != nullptr) calls.cuFileGetVersion(&version);
    trial.cufile_version = version;
  } catch (const Refusal& refusal) {
    trial.refusal = refusal.reason();
  }
}

void read_by_cufile(Trial& trial, int ordinal) {
  if (trial.gpu.empty() || trial.file.empty() || !trial.cufile_version) return;
  const Engine engine = trial_engine();
  const File file(trial.file, OpenMode::read, engine);
  trial.bytes = std::min(MiB, align_down(file.size(), 4 * KiB));
  Device& device = Runtime::of(engine).pipeline(DeviceId::cuda(ordinal)).device();
  const Report report = file.read(device.allocate(trial.bytes), 0).result();
  if (!report.routes.empty()) trial.route = to_string(report.routes.rbegin()->first);
  if (!report.not_direct.empty()) trial.refusal = report.not_direct.front();
}

}  // namespace headrace::checkup
