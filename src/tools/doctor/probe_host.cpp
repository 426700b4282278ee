#include <sys/utsname.h>

#include <array>
#include <fstream>

#include "headrace/error.hpp"
#include "node/system.hpp"
#include "storage/local/io_queue.hpp"
#include "tools/doctor/probes.hpp"
#include "util/text.hpp"

namespace headrace::tools::doctor {
namespace {

// Whether a file of any size has a line that contains `text`. Unset if the file cannot be read.
std::optional<bool> has_line_with(const fs::path& path, std::string_view text) {
  std::ifstream file(path);
  if (!file) return std::nullopt;
  for (std::string line; std::getline(file, line);) {
    if (line.find(text) != std::string::npos) return true;
  }
  return false;
}

void probe_cufile_config(HostFacts& host, const fs::path& root) {
  try {
    const storage::cufile::Config config(root);
    for (const auto* key :
         {"properties.allow_compat_mode", "block.nvme.use_pci_p2pdma",
          "block.nvmeof.use_pci_p2pdma", "block.raid.use_pci_p2pdma", "fs.virtiofs.use_pci_p2pdma",
          "fs.weka.rdma_write_support", "fs.gpfs.gds_write_support"}) {
      if (const auto flag = config.flag(key)) host.cufile_flags[key] = *flag;
    }
    for (const auto* key : {"denylist.mounts", "denylist.filesystems", "denylist.devices",
                            "denylist.drivers", "properties.rdma_dev_addr_list",
                            "fs.lustre.rdma_dev_addr_list", "fs.beegfs.rdma_dev_addr_list",
                            "fs.gpfs.rdma_dev_addr_list", "fs.weka.rdma_dev_addr_list"}) {
      if (auto list = config.list(key); !list.empty()) host.cufile_lists[key] = std::move(list);
    }
    host.uses_dmabuf = config.text("properties.rdma_peer_type") == "dmabuf" ||
                       parse_flag(node::environment_variable({"CUFILE_DMABUF_ENABLE"})) == true;
    host.gds = storage::cufile::read_node_state(config, root);
  } catch (const Error& error) {
    host.cufile_config_error = error.what();
  }
}

// Finds the nvidia-fs hooks in /proc/kallsyms. Any user can read the symbol names, but a container
// may mask the file.
void probe_hooks(HostFacts& host, const fs::path& root) {
  constexpr std::array<std::pair<const char*, const char*>, 5> prefixes{
      {{"nvme", " nvme_v"},
       {"nvme_rdma", " nvme_rdma_v"},
       {"rpcrdma", " rpcrdma_"},
       {"lustre", " lustre_v"},
       {"beegfs", " beegfs_v"}}};
  std::ifstream symbols(root / "proc/kallsyms");
  if (symbols.peek() == EOF) return;
  std::string hooks;
  for (std::string line; std::getline(symbols, line);) {
    if (line.find("_register_nvfs_dma_ops") != std::string::npos) hooks += line + '\n';
  }
  for (const auto& [driver, prefix] : prefixes) {
    host.nvfs_hooks[driver] = hooks.find(prefix) != std::string::npos;
  }
}

void probe_drivers(HostFacts& host, const fs::path& root) {
  const fs::path modules = root / "sys/module";
  if (!sorted_entries(modules).empty()) {
    host.has_peer_memory =
        sysfs_exists(modules / "nvidia_peermem") || sysfs_exists(modules / "nv_peer_mem");
  }
  const std::string driver = read_sysfs_text(root / "proc/driver/nvidia/version");
  host.nvidia_driver = split(driver, '\n')[0];
  const fs::path parameters = root / "proc/driver/nvidia/params";
  host.has_static_bar1 = has_line_with(parameters, "RMForceStaticBar1=1");
  if (host.has_static_bar1 == true) {
    host.has_static_bar1 = has_line_with(parameters, "RmForceDisableIomapWC=1");
  }
  host.kernel_has_p2pdma =
      has_line_with(root / "boot" / ("config-" + host.kernel), "CONFIG_PCI_P2PDMA=y");
  if (sysfs_exists(modules / "nvme_core")) {
    host.nvme_multipath = read_sysfs_text(modules / "nvme_core/parameters/multipath") == "Y";
  }
}

}  // namespace

HostFacts probe_host(const fs::path& root) {
  HostFacts host;
  if (utsname system{}; ::uname(&system) == 0) {
    host.kernel = system.release;
    host.architecture = system.machine;
  }
  // Only x86 has the "hypervisor" CPU flag.
  if (host.architecture == "x86_64")
    host.is_virtual = has_line_with(root / "proc/cpuinfo", " hypervisor");
  host.memlock = node::memlock_limit();
  host.uring_error = storage::local::make_uring_queue() ? 0 : errno;
  try {
    host.direct_disabled = !node::resolve_settings({}).direct;
  } catch (const Error& error) {
    host.options_error = error.what();
  }
  probe_cufile_config(host, root);
  probe_drivers(host, root);
  if (host.gds && host.gds->has_driver) probe_hooks(host, root);
  return host;
}

}  // namespace headrace::tools::doctor
