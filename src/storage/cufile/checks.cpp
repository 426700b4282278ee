#include "storage/cufile/checks.hpp"

#include <fstream>

#include "util/error.hpp"

namespace headrace::storage::cufile {
namespace {

namespace fs = std::filesystem;

bool exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

Reason unsupported(const node::Mount& mount, std::string_view what) {
  return {"unsupported_mount", fmt::format("{} is {}, which DMA cannot reach.", mount.point, what),
          "Keep the file on ext4 or XFS straight on NVMe, or on a network file system with RDMA."};
}

}  // namespace

NodeState read_node_state(const Config& config, const fs::path& root) {
  return {config.flag("properties.force_compat_mode").value_or(false),
          config.flag("properties.use_pci_p2pdma").value_or(false),
          cufile::exists(root / "proc/driver/nvidia-fs"), cufile::exists(root / "dev/nvidia-fs0"),
          !std::ifstream(root / "proc/modules")};
}

std::optional<Reason> check_node(const NodeState& node) {
  if (node.forces_compat) {
    return Reason{"compat_forced", "cuFile is configured never to use DMA.",
                  "Turn force_compat_mode off in cufile.json and CUFILE_FORCE_COMPAT_MODE."};
  }
  if (!node.uses_p2pdma && !node.has_driver) {
    return Reason{"no_gds_driver", "The GPUDirect Storage driver, nvidia-fs, is not loaded.",
                  "Install and load it, or set up P2PDMA and use_pci_p2pdma in cufile.json."};
  }
  if (!node.uses_p2pdma && !node.has_devices) {
    return Reason{"no_gds_device", "nvidia-fs is loaded, but its devices are not in /dev.",
                  "Give the container /dev/nvidia-fs* and /run/udev."};
  }
  // Versions 1.17.1 and 1.20.1 spin for ever in cuFileDriverOpen.
  if (node.lacks_module_list) {
    return Reason{"no_module_list", "/proc/modules cannot be read, and without it cuFile hangs.",
                  "Use a kernel or sandbox that has that file. It may be empty."};
  }
  return std::nullopt;
}

Reason bad_config(std::string_view error) {
  return {"bad_cufile_config", fmt::format("{}.", error), "Correct that file."};
}

// This lists only what is known to fail, so that a file system which a later cuFile serves is
// tried.
std::optional<Reason> check_mount(const node::Mount& mount, std::string_view device) {
  for (const auto* type : {"tmpfs", "ramfs", "overlay", "btrfs", "zfs", "squashfs", "9p", "fuse"}) {
    if (mount.type.starts_with(type)) return unsupported(mount, "on " + mount.type);
  }
  if (mount.type.starts_with("nfs") && !mount.option("proto").value_or("").starts_with("rdma")) {
    Reason reason = unsupported(mount, "on NFS without RDMA");
    reason.fix = "Mount it with proto=rdma,port=20049, from a server that has NFS over RDMA.";
    return reason;
  }
  if (device.starts_with("dm-")) return unsupported(mount, "on device-mapper (LVM or LUKS)");
  if (device.starts_with("loop")) return unsupported(mount, "on a loop device");
  if (device.starts_with("vd") || device.starts_with("xvd")) {
    return unsupported(mount, "on a virtual disk");
  }
  return std::nullopt;
}

std::optional<Reason> check_mount(std::uint64_t drive, const fs::path& root) {
  const auto mount = node::mount_of_device(node::read_mounts(root), drive);
  if (!mount) return std::nullopt;
  std::error_code ignored;
  const fs::path device = fs::read_symlink(root / "sys/dev/block" / mount->device, ignored);
  return check_mount(*mount, device.filename().native());
}

}  // namespace headrace::storage::cufile
