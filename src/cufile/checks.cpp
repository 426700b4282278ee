#include "checks.hpp"

#include <sys/sysmacros.h>

#include <fstream>
#include <sstream>

#include "fail.hpp"

namespace headrace::cufile {
namespace {

namespace fs = std::filesystem;

bool exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

struct Mount {
  std::string point, type, options;
};

std::optional<Mount> mount_of(const std::string& numbers, const fs::path& root) {
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string device;
    Mount mount;
    fields >> skipped >> skipped >> device >> skipped >> mount.point;
    if (device != numbers) continue;
    while (fields >> skipped && skipped != "-") {
    }
    if (fields >> mount.type >> skipped >> mount.options) return mount;
  }
  return std::nullopt;
}

Reason unsupported(const Mount& mount, std::string_view what) {
  return {"unsupported_mount", fmt::format("{} is {}, which DMA cannot reach.", mount.point, what),
          "Keep the file on ext4 or XFS straight on NVMe, or on a network file system with RDMA."};
}

}  // namespace

std::optional<Reason> check_node(const Config& config, const fs::path& root) {
  if (config.flag("properties.force_compat_mode").value_or(false)) {
    return Reason{"compat_forced", "cuFile is configured never to use DMA.",
                  "Turn force_compat_mode off in cufile.json and CUFILE_FORCE_COMPAT_MODE."};
  }
  if (config.flag("properties.use_pci_p2pdma").value_or(false)) return std::nullopt;
  if (!cufile::exists(root / "proc/driver/nvidia-fs")) {
    return Reason{"no_gds_driver", "The GPUDirect Storage driver, nvidia-fs, is not loaded.",
                  "Install and load it, or set up P2PDMA and use_pci_p2pdma in cufile.json."};
  }
  if (!cufile::exists(root / "dev/nvidia-fs0")) {
    return Reason{"no_gds_device", "nvidia-fs is loaded, but its devices are not in /dev.",
                  "Give the container /dev/nvidia-fs* and /run/udev."};
  }
  return std::nullopt;
}

// It names what is known to fail, so that a file system which a later cuFile serves is tried.
std::optional<Reason> check_mount(std::uint64_t drive, const fs::path& root) {
  const std::string numbers = fmt::format("{}:{}", major(drive), minor(drive));
  const auto mount = mount_of(numbers, root);
  if (!mount) return std::nullopt;
  for (const auto* type : {"tmpfs", "ramfs", "overlay", "btrfs", "zfs", "squashfs", "9p", "fuse"}) {
    if (mount->type.starts_with(type)) return unsupported(*mount, "on " + mount->type);
  }
  if (mount->type.starts_with("nfs") && mount->options.find("proto=rdma") == std::string::npos) {
    return unsupported(*mount, "on NFS without RDMA");
  }
  std::error_code ignored;
  const std::string device =
      fs::read_symlink(root / "sys/dev/block" / numbers, ignored).filename().string();
  if (device.starts_with("dm-")) return unsupported(*mount, "on device-mapper (LVM or LUKS)");
  if (device.starts_with("loop")) return unsupported(*mount, "on a loop device");
  if (device.starts_with("vd") || device.starts_with("xvd")) {
    return unsupported(*mount, "on a virtual disk");
  }
  return std::nullopt;
}

}  // namespace headrace::cufile
