// The file system, and what lies under it.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "rules.hpp"

namespace headrace::checkup {
namespace {

bool is_one_of(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

void judge_data_mode(Case& at, const Mount& mount) {
  const auto mode = mount.option("data");
  if (mode == "ordered") return at.pass("ext4_data_mode", "ext4 is mounted with data=ordered.");
  at.presume_blocked(
      {"ext4_data_mode",
       mode
           ? fmt::format("{} is mounted with data={}, but cuFile needs data=ordered.", mount.point,
                         *mode)
           : fmt::format("The options of {} do not show data=ordered. cuFile needs it spelled out.",
                         mount.point),
       "Add data=ordered to its options in /etc/fstab, and mount it afresh."});
}

void judge_layer(Case& at, const Layer& layer) {
  if (layer.kind == "md" && layer.detail != "raid0") {
    at.warn({"raid_level",
             fmt::format("{} is {}, and cuFile may serve only RAID 0.", layer.name, layer.detail),
             "Use RAID 0, or a file system on each drive."});
  }
  if (layer.transport.empty() || is_one_of(layer.transport, {"pcie", "rdma"})) return;
  if (at.mount()->type == "lustre") {
    return at.unknown({"drive",
                       "Lustre's management server is reached by TCP. Its data may go another way, "
                       "but DMA needs RDMA.",
                       "See which networks 'lnetctl net show' lists."});
  }
  if (layer.kind == "server" || layer.transport == "tcp") {
    return at.presume_blocked({"no_rdma",
                               fmt::format("{} is reached by {}, and DMA needs RDMA.",
                                           at.mount()->point, layer.transport),
                               "Connect by RDMA, as with 'nvme connect -t rdma'."});
  }
  at.presume_blocked({"not_nvme",
                      fmt::format("{} is on a drive of the type {}, and DMA needs NVMe.",
                                  at.mount()->point, layer.transport),
                      "Keep the data on an NVMe drive."});
}

// The same checks as a load makes, but on every layer.
void judge_stack(Case& at, const Mount& mount) {
  const std::size_t findings = at.findings.size();
  auto refusal = cufile::check_mount(mount, "");
  for (const Layer& layer : at.layers()) {
    if (!refusal && layer.kind != "server") refusal = cufile::check_mount(mount, layer.name);
  }
  if (refusal) return at.block(*refusal);
  for (const Layer& layer : at.layers()) judge_layer(at, layer);

  const bool is_parallel = is_one_of(mount.type, {"wekafs", "gpfs", "beegfs"});
  const auto ends_in_hardware = [](const Layer& layer) { return !layer.transport.empty(); };
  if (mount.type == "virtiofs") {
    at.unknown({"drive", "virtiofs does not show the host's storage.", ""});
  } else if (!is_parallel && !is_one_of(mount.type, {"ext4", "xfs", "nfs", "nfs4", "lustre"})) {
    at.unknown({"file_system", fmt::format("cuFile is not known to serve {}.", mount.type), ""});
  } else if (is_parallel) {
    at.unknown({"drive", fmt::format("{} does not show which network it uses.", mount.type),
                "Check with its own tools that it runs on RDMA."});
  } else if (std::ranges::none_of(at.layers(), ends_in_hardware)) {
    at.unknown({"drive", fmt::format("The hardware under {} cannot be seen.", mount.point),
                "Give the container the host's /sys."});
  } else if (at.findings.size() == findings) {
    at.pass("mount",
            fmt::format("{} is {}, on hardware that DMA can reach.", mount.point, mount.type));
  }
}

void judge_udev(Case& at) {
  const auto has_data = at.facts.storage->has_udev_data;
  if (!has_data) {
    at.unknown(
        {"udev_data", "udev's record of the drive cannot be read.", "Give access to /run/udev."});
  } else if (*has_data) {
    at.pass("udev_data", "udev has a record of the drive.");
  } else {
    at.presume_blocked(
        {"no_udev_data",
         "udev has no record of the drive here, and without one cuFile registers no file.",
         "Give the container the host's /run/udev, read-only."});
  }
}

void judge_denylist(Case& at, const Mount& mount, const Host& host) {
  std::vector<std::pair<std::string, std::string>> names{
      {"mounts", mount.point}, {"filesystems", mount.type}, {"devices", mount.source}};
  for (const Layer& layer : at.layers()) {
    names.emplace_back("devices", "/dev/" + layer.name);
    if (layer.transport == "pcie") names.emplace_back("drivers", "nvme");
    if (layer.transport == "rdma") names.emplace_back("drivers", "nvme_rdma");
  }
  for (const auto& [list, name] : names) {
    const auto denied = host.cufile_lists.find("denylist." + list);
    if (denied == host.cufile_lists.end() || std::ranges::count(denied->second, name) == 0)
      continue;
    at.presume_blocked({"denylisted",
                        fmt::format("cufile.json lists {} in {}.", name, denied->first),
                        "Take it off that list."});
  }
}

// These two do their RDMA in user space.
void judge_user_rdma(Case& at, const Mount& mount, const Host& host) {
  const bool is_weka = mount.type == "wekafs";
  if (!is_weka && mount.type != "gpfs") {
    return at.pass("peer_memory", fmt::format("{} does not need nvidia_peermem.", mount.type));
  }
  if (host.uses_dmabuf) {
    at.pass("peer_memory", "cuFile is set to use DMA-BUF, which needs no nvidia_peermem.");
  } else if (!host.has_peer_memory) {
    at.unknown({"peer_memory", "The kernel's modules cannot be listed.", ""});
  } else if (*host.has_peer_memory) {
    at.pass("peer_memory", "nvidia_peermem is loaded.");
  } else {
    at.presume_blocked({"no_peer_memory",
                        fmt::format("{} needs nvidia_peermem, which is not loaded.", mount.type),
                        "Run 'modprobe nvidia_peermem', or set properties.rdma_peer_type to "
                        "\"dmabuf\" in cufile.json."});
  }
  const std::string own = is_weka ? "fs.weka." : "fs.gpfs.";
  if (!host.gds) return;
  if (!host.cufile_lists.contains("properties.rdma_dev_addr_list") &&
      !host.cufile_lists.contains(own + "rdma_dev_addr_list")) {
    at.warn({"no_rdma_addresses",
             "cufile.json names no address for RDMA, unless a mount_table in it does.",
             "List this node's in properties.rdma_dev_addr_list."});
  }
  const std::string writes = own + (is_weka ? "rdma_write_support" : "gds_write_support");
  if (!host.cufile_flags.contains(writes) || !host.cufile_flags.at(writes)) {
    at.warn({"writes_not_direct", fmt::format("cuFile writes to {} through the host.", mount.type),
             fmt::format("Set {} in cufile.json.", writes)});
  }
}

void judge_atime(Case& at, const Mount& mount) {
  if (mount.option("noatime") || mount.option("relatime") || mount.option("ro")) {
    return at.pass("atime", "Reads do not each update a file's access time.");
  }
  at.warn({"atime", fmt::format("Every read from {} updates the file's access time.", mount.point),
           "Mount it with noatime."});
}

}  // namespace

void judge_mount(Case& at) {
  const Mount* mount = at.mount();
  if (mount == nullptr) {
    return at.unknown({"mount", fmt::format("The mount of {} is not known.", at.facts.path), ""});
  }
  judge_stack(at, *mount);
  if (mount->type == "ext4") judge_data_mode(at, *mount);
  if (is_one_of(mount->type, {"ext4", "xfs"})) judge_udev(at);
  if (const auto& host = at.facts.host) {
    judge_denylist(at, *mount, *host);
    judge_user_rdma(at, *mount, *host);
  }
  judge_atime(at, *mount);
}

}  // namespace headrace::checkup
