// What gathers the facts. `root` is where /proc, /sys, /dev, /run and /etc are found.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "facts.hpp"

namespace headrace::checkup {

Host probe_host(const std::filesystem::path& root);

/// These two fill in `nodes` and `numa_nodes`, or throw.
void probe_topology(Facts& facts);
void read_topology(const std::filesystem::path& xml, Facts& facts);
/// Adds what sysfs says of a node.
void probe_pci(Node& node, const std::filesystem::path& root);

/// `path` has no links or dots in it.
Storage probe_storage(const std::filesystem::path& path, const std::filesystem::path& root);

/// The interface that leads to an IP address, by the routing table. Empty if there is none.
std::string interface_to(const std::string& address, const std::filesystem::path& root);
/// The address of its PCI device, through any bond or VLAN.
std::string pci_address_of_interface(const std::string& name, const std::filesystem::path& root);

/// The steps that use the GPU and the path, in their order. They throw.
void find_gpu(Trial& trial, int ordinal);
void find_trial_file(Trial& trial, const std::filesystem::path& path,
                     const std::filesystem::path& mount_point);
void measure_storage(Trial& trial);
void measure_copies(Trial& trial, int ordinal);
void load_cufile(Trial& trial);
void read_by_cufile(Trial& trial, int ordinal);

}  // namespace headrace::checkup
