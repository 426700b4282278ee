#include "node/system.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <sstream>

#include "util/arithmetic.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::node {
namespace {

namespace fs = std::filesystem;

constexpr int max_cpus = 8192;

std::istringstream words_of(const fs::path& path) {
  return std::istringstream(read_small_file(path).value_or(""));
}

// The folders of this process's cgroups and their ancestors, in cgroup v2 and under one v1
// controller. A container may see only some of them.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  auto lines = words_of(root / "proc/self/cgroup");
  for (std::string id, names, path; std::getline(lines, id, ':') &&
                                    std::getline(lines, names, ':') && std::getline(lines, path);) {
    const bool listed = (',' + names + ',').find(',' + controller + ',') != std::string::npos;
    if (!names.empty() && !listed) continue;
    folders.push_back(root / "sys/fs/cgroup" / (listed ? controller : ""));
    for (const fs::path& component : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / component);
    }
  }
  return folders;
}

// The cores that a cgroup's quota pays for, rounded up.
std::optional<std::int64_t> quota_cores(const fs::path& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(words_of(folder / "cpu.max") >> quota >> period)) {
    words_of(folder / "cpu.cfs_quota_us") >> quota;
    words_of(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return (quota + period - 1) / period;
}

// The number after `key` in a file of keys and numbers.
std::optional<std::uint64_t> field(const fs::path& path, std::string_view key) {
  auto words = words_of(path);
  std::uint64_t value = 0;
  for (std::string word; words >> word;) {
    if (word == key && words >> value) return value;
  }
  return std::nullopt;
}

}  // namespace

std::string environment_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

std::vector<int> read_cpu_list(const fs::path& path) {
  std::vector<int> cpus;
  auto text = words_of(path);
  for (int first = 0; text >> first; text.ignore()) {
    int last = first;
    if (text.peek() == '-') text.ignore() >> last;
    for (int cpu = first; cpu <= std::min(last, max_cpus - 1); ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

CpuAllowance cpu_allowance(const fs::path& root) {
  CpuAllowance allowance;
  allowance.online = static_cast<unsigned>(std::max(1L, sysconf(_SC_NPROCESSORS_ONLN)));
  std::array<cpu_set_t, max_cpus / CPU_SETSIZE> mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) == 0) {
    for (int cpu = 0; cpu < max_cpus; ++cpu) {
      if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) allowance.cpus.push_back(cpu);
    }
  }
  std::int64_t usable = allowance.cpus.empty() ? allowance.online : std::ssize(allowance.cpus);
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    usable = std::min(usable, quota_cores(folder).value_or(usable));
  }
  allowance.usable = static_cast<unsigned>(usable);
  return allowance;
}

std::uint64_t available_ram(const fs::path& root) {
  const auto available = field(root / "proc/meminfo", "MemAvailable:");
  if (!available) return std::numeric_limits<std::uint64_t>::max();
  std::uint64_t bytes = *available * KiB;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    std::uint64_t limit = 0;
    if (!(words_of(folder / "memory.max") >> limit) &&
        !(words_of(folder / "memory.limit_in_bytes") >> limit)) {
      continue;
    }
    // The kernel can reclaim a cgroup's page cache, so only its anonymous memory counts as taken.
    const fs::path stat = folder / "memory.stat";
    const std::uint64_t taken = field(stat, "anon").value_or(field(stat, "total_rss").value_or(0));
    bytes = std::min(bytes, limit - std::min(limit, taken));
  }
  return bytes;
}

std::uint64_t available_host_memory(const fs::path& root) {
  const std::uint64_t ram = available_ram(root);
  const std::uint64_t swap = field(root / "proc/meminfo", "SwapFree:").value_or(0) * KiB;
  return std::max(ram, ram + swap);  // the sum wraps if the amount of RAM is unknown
}

std::uint64_t memlock_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

std::uint64_t descriptors_for(Quota quota) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur / static_cast<unsigned>(quota);
}

bool is_within(Quota quota, int fd) {
  return static_cast<std::uint64_t>(fd) < descriptors_for(quota);
}

unsigned ranks_on_node() {
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                           "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"}) {
    const char* value = std::getenv(name);
    int count = 0;
    if (value != nullptr && std::istringstream(value) >> count && count > 0) {
      return static_cast<unsigned>(count);
    }
  }
  return 1;
}

std::optional<NumaNode> numa_node_of(std::string_view pci_address, const fs::path& root) {
  const fs::path device = root / "sys/bus/pci/devices" / lower_case(pci_address);
  int id = -1;
  if (!(words_of(device / "numa_node") >> id) || id < 0) return std::nullopt;
  return NumaNode{id, read_cpu_list(device / "local_cpulist")};
}

}  // namespace headrace::node
