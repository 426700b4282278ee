// What the operating system lets this process use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "util/arithmetic.hpp"
#include "util/files.hpp"

namespace headrace::node {

/// The first of these environment variables that is set and not empty; else empty.
std::string environment_variable(std::initializer_list<const char*> names);

/// Reads a file with a list of CPUs, such as "0-3,8". Empty if it cannot be read.
std::vector<int> read_cpu_list(const std::filesystem::path& path);

/// The cores that this process may use.
struct CpuAllowance {
  std::vector<int> cpus;  ///< The affinity mask.
  unsigned usable = 1;    ///< As many as the mask and the cgroup quota both allow.
  unsigned online = 1;    ///< All that the machine has.
};

/// Here and below, `root` is the folder that holds proc/ and sys/.
CpuAllowance cpu_allowance(const std::filesystem::path& root = "/");

/// The host memory that could still be filled, within the cgroup's limit, without swap.
std::uint64_t available_ram(const std::filesystem::path& root = "/");
/// The same, counting swap.
std::uint64_t available_host_memory(const std::filesystem::path& root = "/");

/// The limit on locked memory in bytes, or the largest number if there is none.
std::uint64_t memlock_limit();

/// A share of the process's limit on descriptors. Each value is what the limit is divided by, so
/// that some descriptors are left for the program.
enum class Quota : std::uint8_t {
  cache_entries = 2,     ///< They stay open until their job ends, and connections matter more.
  long_lived_files = 4,  ///< Each takes a second descriptor later, for O_DIRECT.
  dataset_shards = 8,    ///< Each takes up to three.
  reopened_files = 16,
};

std::uint64_t descriptors_for(Quota quota);

/// Whether a descriptor that was just opened is within the quota. The kernel gives the lowest free
/// number, so the number tells how many descriptors the process holds at least.
bool is_within(Quota quota, int fd);

/// How many ranks the launcher started on this node, or 1.
unsigned ranks_on_node();

struct NumaNode {
  int id = 0;
  std::vector<int> cpus;
};

/// The node that a PCI device such as "0000:53:00.0" is attached to, where the kernel knows it.
std::optional<NumaNode> numa_node_of(std::string_view pci_address,
                                     const std::filesystem::path& root = "/");

}  // namespace headrace::node
