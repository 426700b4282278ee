// The facts that the doctor collects about a node. Probes fill them in and rules evaluate them. A
// member that is unset or empty could not be read.
//
// A capture is these structs as JSON, keyed by member name. Do not rename a member: stored captures
// depend on the names.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "node/mounts.hpp"
#include "storage/cufile/checks.hpp"

namespace headrace::tools::doctor {

/// A device, bridge or CPU package in the PCIe tree.
struct PciNode {
  /// "machine", "package", "host_bridge", "bridge", "gpu", "drive" for NVMe, "nic" for one with
  /// RDMA, or "other" for any other controller of storage or of a network.
  std::string kind;
  int parent = -1;  ///< Index in Facts::nodes, lower than this node's. -1 for the root.
  std::string address;
  std::string id;  ///< As "vendor:device".
  std::string name;
  std::vector<std::string> system_names;
  std::optional<int> numa;
  std::optional<double> link_rate;  ///< Bytes per second, as reported by hwloc.

  // From sysfs.
  std::optional<double> speed;  ///< In GT/s.
  std::optional<double> max_speed;
  std::optional<int> width;
  std::optional<int> max_width;
  std::optional<unsigned> acs;  ///< The ACS control word; 0 if the bridge has no ACS.
  std::string iommu;            ///< The IOMMU domain's type, or "off".
  std::optional<std::uint64_t> largest_bar;
  std::optional<double> temperature;  ///< In degrees Celsius.
  std::optional<double> temperature_limit;
  std::optional<int> interrupts;
  std::optional<int> interrupt_cpus;  ///< How many CPUs serve the interrupts.
  std::optional<bool> has_local_interrupts;
};

/// The `transport` of a server that is reached by Soft-RoCE, the kernel's imitation of RDMA.
inline constexpr const char* software_rdma = "rxe";

/// One layer of the storage stack between a mount and its hardware.
struct StorageLayer {
  int depth = 0;
  /// "mount", "partition", "md", "dm", "loop", "disk", "controller" or "server".
  std::string kind;
  std::string name;
  std::string detail;
  /// For a controller or a server: "pcie", "virtio", "scsi", "rdma", "tcp" and so on.
  std::string transport;
  std::string address;  ///< PCI address of the device, or of the NIC that reaches it.
};

struct StorageFacts {
  std::optional<node::Mount> mount;
  std::vector<StorageLayer> layers;
  std::optional<bool> has_udev_data;
};

struct HostFacts {
  std::string kernel;
  std::string architecture;
  std::optional<bool> is_virtual;
  std::optional<std::uint64_t> memlock;
  std::optional<int> uring_error;  ///< The errno from setting up io_uring; 0 if it works.
  std::string options_error;
  bool direct_disabled = false;

  std::optional<storage::cufile::NodeState> gds;
  std::string cufile_config_error;
  std::map<std::string, bool> cufile_flags;
  std::map<std::string, std::vector<std::string>> cufile_lists;
  /// For each storage driver, whether it has the hook that nvidia-fs needs. Empty if unknown.
  std::map<std::string, bool> nvfs_hooks;
  std::optional<bool> has_peer_memory;
  bool uses_dmabuf = false;   ///< cuFile registers GPU memory for RDMA without nvidia_peermem.
  std::string nvidia_driver;  ///< The first line of /proc/driver/nvidia/version.
  std::optional<bool> has_static_bar1;
  std::optional<bool> kernel_has_p2pdma;
  std::optional<bool> nvme_multipath;
};

/// Results of the trial, in which the probe process really uses the GPU and reads from the path.
struct TrialFacts {
  std::optional<int> gpus;  ///< The number of GPUs that CUDA reports.
  std::string gpu;          ///< PCI address of the GPU that was used.
  std::string file;
  std::string link_elsewhere;          ///< A link under the path to a file on another mount.
  std::optional<double> storage_rate;  ///< Bytes per second.
  std::optional<double> copy_rate;     ///< From pinned memory to the GPU.
  std::optional<int> cufile_version;
  std::uint64_t bytes = 0;  ///< Size of the read through cuFile.
  std::string route;
  std::optional<Reason> refusal;
};

struct Facts {
  bool is_topology_only = false;
  std::string path;
  std::optional<HostFacts> host;
  std::vector<PciNode> nodes;
  int numa_nodes = 0;
  std::optional<StorageFacts> storage;
  TrialFacts trial;

  std::map<std::string, std::string> errors;  ///< Error messages, by the name of the failed step.
  std::string step;    ///< The step that the probe process did not finish; empty if it finished.
  std::string ending;  ///< If `step` is set: "hung", "crashed" or "exited".
  std::string ending_detail;
};

/// The first key of a capture. Its value is the format version.
inline constexpr const char* version_key = "headrace_facts";

std::string facts_to_json(const Facts& facts, int indent = -1);
/// Parses a capture, skipping unknown keys. Errors name `file`.
Facts parse_facts(std::string_view text, std::string_view file);

}  // namespace headrace::tools::doctor
