// Rules for the file system and the storage stack under it.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "tools/doctor/rules.hpp"

namespace headrace::tools::doctor {
namespace {

bool is_one_of(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

void check_data_mode(Analysis& analysis, const node::Mount& mount) {
  const auto mode = mount.option("data");
  if (mode == "ordered")
    return analysis.pass("ext4_data_mode", "ext4 is mounted with data=ordered.");
  analysis.presume_blocked(
      {"ext4_data_mode",
       mode
           ? fmt::format("{} is mounted with data={}, but cuFile needs data=ordered.", mount.point,
                         *mode)
           : fmt::format("The options of {} do not show data=ordered. cuFile needs it spelled out.",
                         mount.point),
       "Add data=ordered to its options in /etc/fstab, and mount it afresh."});
}

void check_layer(Analysis& analysis, const StorageLayer& layer) {
  if (layer.kind == "md" && layer.detail != "raid0") {
    analysis.warn(
        {"raid_level",
         fmt::format("{} is {}, and cuFile may serve only RAID 0.", layer.name, layer.detail),
         "Use RAID 0, or a file system on each drive."});
  }
  if (const PciNode* drive = analysis.tree.find(layer.address);
      drive != nullptr && is_emulated(*drive)) {
    analysis.presume_blocked(
        {"emulated_drive",
         fmt::format("{} is on an NVMe drive that a hypervisor emulates, which DMA cannot reach.",
                     analysis.mount()->point),
         "Pass a real drive through to this virtual machine."});
  }
  if (layer.transport == software_rdma || layer.transport == "loop") {
    return analysis.presume_blocked(
        {"no_rdma",
         fmt::format("{} is reached by {}, in which the CPU copies the data.",
                     analysis.mount()->point,
                     layer.transport == "loop" ? "NVMe's loop transport" : "Soft-RoCE"),
         "Connect through a NIC that has RDMA, or mount the drive itself."});
  }
  if (layer.kind == "server" && layer.transport == "rdma" && layer.address.empty()) {
    analysis.unknown({"drive", fmt::format("The NIC that leads to {} cannot be seen.", layer.name),
                      "Run 'headrace doctor' in the host's network namespace."});
  }
  if (layer.transport.empty() || is_one_of(layer.transport, {"pcie", "rdma"})) return;
  if (analysis.mount()->type == "lustre") {
    return analysis.unknown(
        {"drive",
         "Lustre's management server is reached by TCP. Its data may go another way, "
         "but DMA needs RDMA.",
         "See which networks 'lnetctl net show' lists."});
  }
  if (layer.kind == "server" || layer.transport == "tcp") {
    return analysis.presume_blocked({"no_rdma",
                                     fmt::format("{} is reached by {}, and DMA needs RDMA.",
                                                 analysis.mount()->point, layer.transport),
                                     "Connect by RDMA, as with 'nvme connect -t rdma'."});
  }
  analysis.presume_blocked({"not_nvme",
                            fmt::format("{} is on a drive of the type {}, and DMA needs NVMe.",
                                        analysis.mount()->point, layer.transport),
                            "Keep the data on an NVMe drive."});
}

// Applies the mount checks of a load to every layer of the stack.
void check_stack(Analysis& analysis, const node::Mount& mount) {
  const std::size_t findings = analysis.findings.size();
  auto refusal = storage::cufile::check_mount(mount, "");
  for (const StorageLayer& layer : analysis.layers()) {
    if (!refusal && layer.kind != "server")
      refusal = storage::cufile::check_mount(mount, layer.name);
  }
  if (refusal) return analysis.block(*refusal);
  for (const StorageLayer& layer : analysis.layers()) check_layer(analysis, layer);

  const bool is_parallel = is_one_of(mount.type, {"wekafs", "gpfs", "beegfs"});
  const auto ends_in_hardware = [](const StorageLayer& layer) { return !layer.transport.empty(); };
  if (mount.type == "virtiofs") {
    analysis.unknown({"drive", "virtiofs does not show the host's storage.", ""});
  } else if (!is_parallel && !is_one_of(mount.type, {"ext4", "xfs", "nfs", "nfs4", "lustre"})) {
    analysis.unknown(
        {"file_system", fmt::format("cuFile is not known to serve {}.", mount.type), ""});
  } else if (is_parallel) {
    analysis.unknown({"drive", fmt::format("{} does not show which network it uses.", mount.type),
                      "Check with its own tools that it runs on RDMA."});
  } else if (std::ranges::none_of(analysis.layers(), ends_in_hardware)) {
    analysis.unknown({"drive", fmt::format("The hardware under {} cannot be seen.", mount.point),
                      "Give the container the host's /sys."});
  } else if (analysis.findings.size() == findings) {
    analysis.pass(
        "mount", fmt::format("{} is {}, on hardware that DMA can reach.", mount.point, mount.type));
  }
}

void check_udev(Analysis& analysis) {
  const auto has_data = analysis.facts.storage->has_udev_data;
  if (!has_data) {
    analysis.unknown(
        {"udev_data", "udev's record of the drive cannot be read.", "Give access to /run/udev."});
  } else if (*has_data) {
    analysis.pass("udev_data", "udev has a record of the drive.");
  } else {
    analysis.presume_blocked(
        {"no_udev_data",
         "udev has no record of the drive here, and without one cuFile registers no file.",
         "Give the container the host's /run/udev, read-only."});
  }
}

void check_denylist(Analysis& analysis, const node::Mount& mount, const HostFacts& host) {
  std::vector<std::pair<std::string, std::string>> names{
      {"mounts", mount.point}, {"filesystems", mount.type}, {"devices", mount.source}};
  for (const StorageLayer& layer : analysis.layers()) {
    names.emplace_back("devices", "/dev/" + layer.name);
    if (layer.transport == "pcie") names.emplace_back("drivers", "nvme");
    if (layer.transport == "rdma") names.emplace_back("drivers", "nvme_rdma");
  }
  for (const auto& [list, name] : names) {
    const auto denied = host.cufile_lists.find("denylist." + list);
    if (denied == host.cufile_lists.end() || std::ranges::count(denied->second, name) == 0)
      continue;
    analysis.presume_blocked({"denylisted",
                              fmt::format("cufile.json lists {} in {}.", name, denied->first),
                              "Take it off that list."});
  }
}

// Checks the RDMA setup of Weka and GPFS, which do their RDMA in user space.
void check_user_rdma(Analysis& analysis, const node::Mount& mount, const HostFacts& host) {
  const bool is_weka = mount.type == "wekafs";
  if (!is_weka && mount.type != "gpfs") {
    return analysis.pass("peer_memory",
                         fmt::format("{} does not need nvidia_peermem.", mount.type));
  }
  if (host.uses_dmabuf) {
    analysis.pass("peer_memory", "cuFile is set to use DMA-BUF, which needs no nvidia_peermem.");
  } else if (!host.has_peer_memory) {
    analysis.unknown({"peer_memory", "The kernel's modules cannot be listed.", ""});
  } else if (*host.has_peer_memory) {
    analysis.pass("peer_memory", "nvidia_peermem is loaded.");
  } else {
    analysis.presume_blocked(
        {"no_peer_memory", fmt::format("{} needs nvidia_peermem, which is not loaded.", mount.type),
         "Run 'modprobe nvidia_peermem', or set properties.rdma_peer_type to "
         "\"dmabuf\" in cufile.json."});
  }
  const std::string own = is_weka ? "fs.weka." : "fs.gpfs.";
  if (!host.gds) return;
  if (!host.cufile_lists.contains("properties.rdma_dev_addr_list") &&
      !host.cufile_lists.contains(own + "rdma_dev_addr_list")) {
    analysis.warn({"no_rdma_addresses",
                   "cufile.json names no address for RDMA, unless a mount_table in it does.",
                   "List this node's in properties.rdma_dev_addr_list."});
  }
  const std::string writes = own + (is_weka ? "rdma_write_support" : "gds_write_support");
  if (!host.cufile_flags.contains(writes) || !host.cufile_flags.at(writes)) {
    analysis.warn({"writes_not_direct",
                   fmt::format("cuFile writes to {} through the host.", mount.type),
                   fmt::format("Set {} in cufile.json.", writes)});
  }
}

void check_atime(Analysis& analysis, const node::Mount& mount) {
  if (mount.option("noatime") || mount.option("relatime") || mount.option("ro")) {
    return analysis.pass("atime", "Reads do not each update a file's access time.");
  }
  analysis.warn({"atime",
                 fmt::format("Every read from {} updates the file's access time.", mount.point),
                 "Mount it with noatime."});
}

}  // namespace

void evaluate_mount(Analysis& analysis) {
  const node::Mount* mount = analysis.mount();
  if (mount == nullptr) {
    return analysis.unknown(
        {"mount", fmt::format("The mount of {} is not known.", analysis.facts.path), ""});
  }
  check_stack(analysis, *mount);
  if (mount->type == "ext4") check_data_mode(analysis, *mount);
  if (is_one_of(mount->type, {"ext4", "xfs"})) check_udev(analysis);
  if (const auto& host = analysis.facts.host) {
    check_denylist(analysis, *mount, *host);
    check_user_rdma(analysis, *mount, *host);
  }
  check_atime(analysis, *mount);
}

}  // namespace headrace::tools::doctor
