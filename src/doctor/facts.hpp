// All that the doctor learns of a node. Probes fill it in, rules judge it, and a capture is its
// JSON. What is unset or empty could not be read.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checks.hpp"
#include "mounts.hpp"

namespace headrace::checkup {

/// A place in the PCIe tree.
struct Node {
  /// "machine", "package", "host_bridge", "bridge", "gpu", "drive" for NVMe, "nic" for one with
  /// RDMA, or "other" for any other controller of storage or of a network.
  std::string kind;
  int parent = -1;  ///< It comes earlier. Only the first node has none.
  std::string address;
  std::string id;  ///< As "vendor:device".
  std::string name;
  std::vector<std::string> system_names;
  std::optional<int> numa;
  std::optional<double> link_rate;  ///< In bytes a second, as hwloc found it.

  // From sysfs.
  std::optional<double> speed;  ///< In GT/s.
  std::optional<double> max_speed;
  std::optional<int> width;
  std::optional<int> max_width;
  std::optional<unsigned> acs;  ///< The control word; 0 where it has no ACS.
  std::string iommu;            ///< Its domain's type, or "off".
  std::optional<std::uint64_t> largest_bar;
  std::optional<double> temperature;  ///< In degrees Celsius.
  std::optional<double> temperature_limit;
  std::optional<int> interrupts;
  std::optional<int> interrupt_cpus;  ///< That serve those.
  std::optional<bool> has_local_interrupts;
};

/// One step from a mount down to its hardware.
struct Layer {
  int depth = 0;
  /// "mount", "partition", "md", "dm", "loop", "disk", "controller" or "server".
  std::string kind;
  std::string name;
  std::string detail;
  /// Of a controller or a server: "pcie", "virtio", "scsi", "rdma", "tcp" and the like.
  std::string transport;
  std::string address;  ///< Of its own PCI device, or of the NIC that leads to it.
};

struct Storage {
  std::optional<Mount> mount;
  std::vector<Layer> layers;
  std::optional<bool> has_udev_data;
};

struct Host {
  std::string kernel;
  std::string architecture;
  std::optional<bool> is_virtual;
  std::optional<std::uint64_t> memlock;
  std::optional<int> uring_error;  ///< 0 where it works.
  std::string options_error;
  bool direct_disabled = false;

  std::optional<cufile::NodeState> gds;
  std::string cufile_config_error;
  std::map<std::string, bool> cufile_flags;
  std::map<std::string, std::vector<std::string>> cufile_lists;
  /// Whether each storage driver has the hook that nvidia-fs needs. Empty if that is not known.
  std::map<std::string, bool> nvfs_hooks;
  std::optional<bool> has_peer_memory;
  bool uses_dmabuf = false;   ///< cuFile registers GPU memory for RDMA without nvidia_peermem.
  std::string nvidia_driver;  ///< Its line in /proc.
  std::optional<bool> has_static_bar1;
  std::optional<bool> kernel_has_p2pdma;
  std::optional<bool> nvme_multipath;
};

/// What was found by using the GPU and the path.
struct Trial {
  std::optional<int> gpus;  ///< That CUDA offers.
  std::string gpu;          ///< The address of the one that was used.
  std::string file;
  std::string link_elsewhere;          ///< A link under the path to a file on another mount.
  std::optional<double> storage_rate;  ///< In bytes a second.
  std::optional<double> copy_rate;     ///< From pinned memory to the GPU.
  std::optional<int> cufile_version;
  std::uint64_t bytes = 0;  ///< Of the read through cuFile.
  std::string route;
  std::optional<Reason> refusal;
};

struct Facts {
  bool is_topology_only = false;
  std::string path;
  std::optional<Host> host;
  std::vector<Node> nodes;
  int numa_nodes = 0;
  std::optional<Storage> storage;
  Trial trial;

  std::map<std::string, std::string> errors;  ///< By the step that failed.
  std::string step;    ///< The one that was under way at the end; empty if all had ended.
  std::string ending;  ///< Then "hung", "crashed" or "exited".
  std::string ending_detail;
};

/// The first key of a capture.
inline constexpr const char* version_key = "headrace_facts";

std::string to_json(const Facts& facts, int indent = -1);
/// Keys that it does not know are skipped. Throws an error that names `file`.
Facts parse_facts(std::string_view text, std::string_view file);

}  // namespace headrace::checkup
