// The probes, which collect the doctor's Facts.
//
// Probes run in a child process, because a library, driver or mount may hang or crash them. Before
// each step the child sends all its facts as one line of JSON, so a failing step loses nothing.
//
// A `root` parameter is the folder that holds /proc, /sys, /dev, /run and /etc; tests fake it.
#pragma once

#include <string>
#include <string_view>

#include "tools/doctor/doctor.hpp"
#include "tools/doctor/facts.hpp"
#include "tools/doctor/sysfs.hpp"

namespace headrace::tools::doctor {

/// The descriptor on which the child sends its lines. Libraries may write to stdout and stderr.
inline constexpr int facts_descriptor = 3;
/// Starts a line that reports an error in the request. The ErrorKind, errno and message follow.
inline constexpr std::string_view error_mark = "error ";

/// Starts the probe process and collects its facts. Throws if the path or the topology is invalid.
Facts gather_facts(const DoctorRequest& request);

HostFacts probe_host(const fs::path& root);

/// Fill in `facts.nodes` and `facts.numa_nodes`, from this machine or from an hwloc XML export.
void probe_topology(Facts& facts);
void read_topology(const fs::path& xml, Facts& facts);
/// Adds the link, ACS, IOMMU, temperature and interrupt facts from sysfs to `node`.
void probe_pci(PciNode& node, const fs::path& root);

/// Traces the storage stack under `path`, which must be canonical.
StorageFacts probe_storage(const fs::path& path, const fs::path& root);

/// The network interface that routes to an IP address. Empty if there is none.
std::string interface_to(const std::string& address, const fs::path& root);
/// The PCI address of a network interface, looking through any bond or VLAN.
std::string pci_address_of_interface(const std::string& name, const fs::path& root);

/// The steps of the trial, in the order in which they run. Each may throw.
void find_gpu(TrialFacts& trial, int ordinal);
void find_trial_file(TrialFacts& trial, const fs::path& path, const fs::path& mount_point);
void measure_storage(TrialFacts& trial);
void measure_copies(TrialFacts& trial, int ordinal);
void load_cufile(TrialFacts& trial);
void read_by_cufile(TrialFacts& trial, int ordinal);

}  // namespace headrace::tools::doctor
