#include <sys/utsname.h>

#include <array>
#include <fstream>

#include "headrace/error.hpp"
#include "io_queue.hpp"
#include "probes.hpp"
#include "sysfs.hpp"
#include "system.hpp"
#include "text.hpp"

namespace headrace::checkup {
namespace {

// Unset if it cannot be read. It may be of any size.
std::optional<bool> has_line_with(const fs::path& path, std::string_view text) {
  std::ifstream file(path);
  if (!file) return std::nullopt;
  for (std::string line; std::getline(file, line);) {
    if (line.find(text) != std::string::npos) return true;
  }
  return false;
}

void probe_cufile_config(Host& host, const fs::path& root) {
  try {
    const cufile::Config config(root);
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
                       parse_flag(variable({"CUFILE_DMABUF_ENABLE"})) == true;
    host.gds = cufile::read_node_state(config, root);
  } catch (const Error& error) {
    host.cufile_config_error = error.what();
  }
}

// The kernel lists its symbols' names to anyone, but a container may have the file emptied.
void probe_hooks(Host& host, const fs::path& root) {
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

void probe_drivers(Host& host, const fs::path& root) {
  const fs::path modules = root / "sys/module";
  if (!entries_of(modules).empty()) {
    host.has_peer_memory =
        is_there(modules / "nvidia_peermem") || is_there(modules / "nv_peer_mem");
  }
  const std::string driver = text_of(root / "proc/driver/nvidia/version");
  host.nvidia_driver = split(driver, '\n')[0];
  const fs::path parameters = root / "proc/driver/nvidia/params";
  host.has_static_bar1 = has_line_with(parameters, "RMForceStaticBar1=1");
  if (host.has_static_bar1 == true) {
    host.has_static_bar1 = has_line_with(parameters, "RmForceDisableIomapWC=1");
  }
  host.kernel_has_p2pdma =
      has_line_with(root / "boot" / ("config-" + host.kernel), "CONFIG_PCI_P2PDMA=y");
  if (is_there(modules / "nvme_core")) {
    host.nvme_multipath = text_of(modules / "nvme_core/parameters/multipath") == "Y";
  }
}

}  // namespace

Host probe_host(const fs::path& root) {
  Host host;
  if (utsname system{}; ::uname(&system) == 0) {
    host.kernel = system.release;
    host.architecture = system.machine;
  }
  // Only x86 has this flag.
  if (host.architecture == "x86_64")
    host.is_virtual = has_line_with(root / "proc/cpuinfo", " hypervisor");
  host.memlock = memlock_limit();
  host.uring_error = make_uring_queue() ? 0 : errno;
  try {
    host.direct_disabled = !resolve({}).direct;
  } catch (const Error& error) {
    host.options_error = error.what();
  }
  probe_cufile_config(host, root);
  probe_drivers(host, root);
  if (host.gds && host.gds->has_driver) probe_hooks(host, root);
  return host;
}

}  // namespace headrace::checkup
