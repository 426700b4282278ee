// From a path down to its hardware.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "fail.hpp"
#include "probes.hpp"
#include "sysfs.hpp"
#include "system.hpp"

namespace headrace::checkup {
namespace {

constexpr int deepest = 24;

// Some mounts show who they log in as, and a capture is passed around.
Mount without_secrets(Mount mount) {
  std::string kept;
  for (const std::string_view option : split(mount.options, ',')) {
    const std::string key = lower_case(option.substr(0, option.find('=')));
    const auto mentions = [&](const char* word) { return key.find(word) != std::string::npos; };
    if (std::ranges::any_of(std::array{"pass", "secret", "token", "key"}, mentions)) continue;
    kept.append(kept.empty() ? "" : ",").append(option);
  }
  mount.options = kept;
  return mount;
}

std::string value_in(const std::string& list, std::string_view key) {
  return Mount{.options = list}.option(key).value_or("");
}

class Walk {
 public:
  explicit Walk(const fs::path& root) : root_(root), mounts_(read_mounts(root)) {}

  Storage from(const fs::path& path) {
    Storage storage;
    const Mount* mount = mount_of(path);
    if (mount == nullptr) return storage;
    storage.mount = without_secrets(*mount);
    add_mount(*mount, 0);
    storage.layers = std::move(layers_);
    if (!block_device_of(*mount).empty()) storage.has_udev_data = has_udev_data(*mount);
    return storage;
  }

 private:
  // A mount may hide a deeper one, so the kernel's word comes first.
  const Mount* mount_of(const fs::path& path) const {
    struct statx facts{};
    if (root_ == "/" && ::statx(AT_FDCWD, path.c_str(), 0, STATX_MNT_ID, &facts) == 0 &&
        (facts.stx_mask & STATX_MNT_ID) != 0) {
      const auto found = std::ranges::find(mounts_, facts.stx_mnt_id, &Mount::id);
      if (found != mounts_.end()) return &*found;
    }
    return mount_above(mounts_, path);
  }

  fs::path block_device_of(const Mount& mount) const {
    if (!mount.device.starts_with("0:")) return resolved(root_ / "sys/dev/block" / mount.device);
    // btrfs has numbers of its own.
    if (!mount.source.starts_with("/dev/")) return {};
    const fs::path node = resolved(root_ / fs::path(mount.source).relative_path());
    return resolved(root_ / "sys/class/block" /
                    (node.empty() ? fs::path(mount.source) : node).filename());
  }

  std::optional<bool> has_udev_data(const Mount& mount) const {
    const auto record = read_small_file(root_ / "run/udev/data" / ("b" + mount.device));
    if (record) return record->find("E:ID_FS_TYPE=") != std::string::npos;
    return errno == ENOENT ? std::optional(false) : std::nullopt;
  }

  // In a container the path may be one of the host's, and so lie on the wrong mount here.
  void add_mount_under(const fs::path& path, const Mount* above, int depth) {
    if (path.empty() || !is_there(root_ / path.relative_path())) return;
    const Mount* mount = mount_of(path);
    if (mount != nullptr && mount != above) add_mount(*mount, depth);
  }

  void add_mount(const Mount& mount, int depth) {
    if (depth > deepest) return;
    layers_.push_back({depth, "mount", mount.point, mount.type});
    if (const fs::path device = block_device_of(mount); !device.empty()) {
      add_block_device(device, depth + 1);
    } else if (mount.type == "overlay") {
      const std::string lower = mount.option("lowerdir").value_or("");
      add_mount_under(mount.option("upperdir").value_or(std::string(split(lower, ':')[0])), &mount,
                      depth + 1);
    } else if (mount.type.starts_with("nfs") && mount.type != "nfsd") {
      const std::string protocol = mount.option("proto").value_or("");
      add_server(mount.option("addr").value_or(""), protocol.substr(0, protocol.find('6')), "",
                 depth + 1);
    } else if (mount.type == "lustre") {
      // As in 10.0.0.1@o2ib:/name, which is the management server.
      const auto nid = split(split(split(mount.source, ':')[0], ',')[0], '@');
      if (nid.size() != 2) return;
      add_server(std::string(nid[0]), nid[1].starts_with("tcp") ? "tcp" : "rdma", "", depth + 1);
    }
  }

  void add_server(const std::string& address, const std::string& transport, std::string interface,
                  int depth) {
    if (interface.empty()) interface = interface_to(address, root_);
    layers_.push_back({depth, "server", address, interface.empty() ? "" : "through " + interface,
                       transport,
                       interface.empty() ? "" : pci_address_of_interface(interface, root_)});
  }

  void add_block_device(const fs::path& device, int depth) {
    if (depth > deepest || device.empty()) return;
    const std::string name = device.filename();
    if (is_there(device / "partition")) {
      layers_.push_back({depth, "partition", name});
      return add_block_device(device.parent_path(), depth + 1);
    }
    if (is_there(device / "loop")) {
      const std::string file = text_of(device / "loop/backing_file");
      layers_.push_back({depth, "loop", name, file});
      return add_mount_under(file, nullptr, depth + 1);
    }
    if (is_there(device / "md")) {
      layers_.push_back({depth, "md", name, text_of(device / "md/level")});
    } else if (is_there(device / "dm")) {
      const std::string uuid = text_of(device / "dm/uuid");
      const std::string use =
          uuid.find('-') == std::string::npos ? "" : std::string(split(uuid, '-')[0]) + ' ';
      layers_.push_back({depth, "dm", name, use + text_of(device / "dm/name")});
    } else {
      return add_disk(device, depth);
    }
    for (const fs::path& under : entries_of(device / "slaves")) {
      add_block_device(resolved(under), depth + 1);
    }
  }

  void add_disk(const fs::path& disk, int depth) {
    const std::string name = disk.filename();
    const fs::path owner = disk.parent_path();
    const bool is_multipath = owner.filename().native().starts_with("nvme-subsys");
    layers_.push_back({depth, "disk", name, is_multipath ? "multipath" : ""});
    if (is_multipath) {
      auto paths = entries_of(disk / "multipath");
      for (fs::path& path : paths) path = resolved(path).parent_path();
      // Before Linux 6.15 only the subsystem has links.
      for (const fs::path& controller : paths.empty() ? entries_of(owner, "nvme") : paths) {
        if (is_there(controller / "transport")) add_controller(resolved(controller), depth + 1);
      }
    } else if (is_there(owner / "transport")) {
      add_controller(owner, depth + 1);
    } else if (const std::string address = pci_address_above(disk); !address.empty()) {
      const bool is_virtio = disk.native().find("/virtio") != std::string::npos;
      const char* other = name.starts_with("sd") ? "scsi" : "other";
      layers_.push_back({depth + 1, "controller", "", "", is_virtio ? "virtio" : other, address});
    }
  }

  void add_controller(const fs::path& controller, int depth) {
    const std::string transport = text_of(controller / "transport");
    layers_.push_back({depth, "controller", controller.filename(), text_of(controller / "model"),
                       transport, transport == "pcie" ? pci_address_above(controller) : ""});
    if (transport != "rdma" && transport != "tcp") return;
    const std::string address = text_of(controller / "address");
    add_server(value_in(address, "traddr"), transport, value_in(address, "host_iface"), depth + 1);
  }

  const fs::path root_;
  const std::vector<Mount> mounts_;
  std::vector<Layer> layers_;
};

}  // namespace

Storage probe_storage(const fs::path& path, const fs::path& root) { return Walk(root).from(path); }

}  // namespace headrace::checkup
