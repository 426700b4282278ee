// What the operating system lets this process use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arithmetic.hpp"

namespace headrace {

/// A file of up to `most` bytes, whole. Unset, with errno set, if it cannot be read.
std::optional<std::string> read_small_file(const std::filesystem::path& path,
                                           std::uint64_t most = MiB);

/// The first of these environment variables that is set and not empty; else empty.
std::string variable(std::initializer_list<const char*> names);

/// Reads the kernel's "0-3,8". Empty if it cannot.
std::vector<int> read_cpu_list(const std::filesystem::path& path);

/// The cores that this process may use.
struct CpuAllowance {
  std::vector<int> cpus;  ///< The affinity mask.
  unsigned usable = 1;    ///< As many as the mask and the cgroup quota both allow.
  unsigned online = 1;    ///< All that the machine has.
};

/// `root` is where /proc and /sys are found, here and below.
CpuAllowance cpu_allowance(const std::filesystem::path& root = "/");

/// The host memory that could still be filled, within the cgroup's limit, counting swap.
std::uint64_t available_host_memory(const std::filesystem::path& root = "/");

/// In bytes; the greatest number where there is none.
std::uint64_t memlock_limit();

/// How many ranks the launcher started on this node, or 1.
unsigned ranks_on_node();

struct NumaNode {
  int id = 0;
  std::vector<int> cpus;
};

/// The node that a PCI device such as "0000:53:00.0" is attached to, where the kernel knows it.
std::optional<NumaNode> numa_node_of(std::string_view pci_address,
                                     const std::filesystem::path& root = "/");

}  // namespace headrace
