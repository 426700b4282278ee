// Traces a path through mounts and block devices down to its controllers or servers.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "node/system.hpp"
#include "tools/doctor/probes.hpp"
#include "util/error.hpp"

namespace headrace::tools::doctor {
namespace {

constexpr int max_stack_depth = 24;

// Removes mount options that may hold credentials, because users share captures.
node::Mount without_secrets(node::Mount mount) {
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
  return node::Mount{.options = list}.option(key).value_or("");
}

class StorageWalker {
 public:
  explicit StorageWalker(const fs::path& root) : root_(root), mounts_(node::read_mounts(root)) {}

  StorageFacts from(const fs::path& path) {
    StorageFacts storage;
    const node::Mount* mount = mount_of(path);
    if (mount == nullptr) return storage;
    storage.mount = without_secrets(*mount);
    add_mount(*mount, 0);
    storage.layers = std::move(layers_);
    if (!block_device_of(*mount).empty()) storage.has_udev_data = has_udev_data(*mount);
    return storage;
  }

 private:
  // Prefers the kernel's mount ID to a match by prefix, because a mount can hide a deeper one.
  const node::Mount* mount_of(const fs::path& path) const {
    struct statx status{};
    if (root_ == "/" && ::statx(AT_FDCWD, path.c_str(), 0, STATX_MNT_ID, &status) == 0 &&
        (status.stx_mask & STATX_MNT_ID) != 0) {
      const auto found = std::ranges::find(mounts_, status.stx_mnt_id, &node::Mount::id);
      if (found != mounts_.end()) return &*found;
    }
    return node::mount_above(mounts_, path);
  }

  fs::path block_device_of(const node::Mount& mount) const {
    if (!mount.device.starts_with("0:"))
      return canonical_or_empty(root_ / "sys/dev/block" / mount.device);
    // btrfs reports anonymous device numbers, so find its device by the mount's source.
    if (!mount.source.starts_with("/dev/")) return {};
    const fs::path node = canonical_or_empty(root_ / fs::path(mount.source).relative_path());
    return canonical_or_empty(root_ / "sys/class/block" /
                              (node.empty() ? fs::path(mount.source) : node).filename());
  }

  std::optional<bool> has_udev_data(const node::Mount& mount) const {
    const auto record = read_small_file(root_ / "run/udev/data" / ("b" + mount.device));
    if (record) return record->find("E:ID_FS_TYPE=") != std::string::npos;
    return errno == ENOENT ? std::optional(false) : std::nullopt;
  }

  // Adds the mount that backs an overlay or a loop device. In a container, `path` may be a host
  // path that does not exist here, or that resolves to the wrong mount.
  void add_mount_under(const fs::path& path, const node::Mount* above, int depth) {
    if (path.empty() || !sysfs_exists(root_ / path.relative_path())) return;
    const node::Mount* mount = mount_of(path);
    if (mount != nullptr && mount != above) add_mount(*mount, depth);
  }

  void add_mount(const node::Mount& mount, int depth) {
    if (depth > max_stack_depth) return;
    layers_.push_back({depth, "mount", mount.point, mount.type});
    if (const fs::path device = block_device_of(mount); !device.empty()) {
      for (const fs::path& member : with_other_members(device)) add_block_device(member, depth + 1);
    } else if (mount.type == "overlay") {
      const std::string lower = mount.option("lowerdir").value_or("");
      add_mount_under(mount.option("upperdir").value_or(std::string(split(lower, ':')[0])), &mount,
                      depth + 1);
    } else if (mount.type.starts_with("nfs") && mount.type != "nfsd") {
      const std::string protocol = mount.option("proto").value_or("");
      add_server(mount.option("addr").value_or(""), protocol.substr(0, protocol.find('6')), "",
                 depth + 1);
    } else if (mount.type == "lustre") {
      // The source names the management server, as in 10.0.0.1@o2ib:/name.
      const auto nid = split(split(split(mount.source, ':')[0], ',')[0], '@');
      if (nid.size() != 2) return;
      add_server(std::string(nid[0]), nid[1].starts_with("tcp") ? "tcp" : "rdma", "", depth + 1);
    }
  }

  // Only Soft-RoCE's devices name a `parent`.
  bool has_software_rdma(const std::string& interface) const {
    const auto is_on_it = [&](const fs::path& device) {
      return read_sysfs_text(device / "parent") == interface;
    };
    return !interface.empty() &&
           std::ranges::any_of(sorted_entries(root_ / "sys/class/infiniband"), is_on_it);
  }

  // The mount table names only one device of a btrfs that has several.
  std::vector<fs::path> with_other_members(const fs::path& device) const {
    for (const fs::path& volume : sorted_entries(root_ / "sys/fs/btrfs")) {
      auto members = sorted_entries(volume / "devices");
      for (fs::path& member : members) member = canonical_or_empty(member);
      if (std::ranges::count(members, device) > 0) return members;
    }
    return {device};
  }

  void add_server(const std::string& address, const std::string& transport, std::string interface,
                  int depth) {
    if (interface.empty()) interface = interface_to(address, root_);
    layers_.push_back(
        {depth, "server", address, interface.empty() ? "" : "through " + interface,
         transport == "rdma" && has_software_rdma(interface) ? software_rdma : transport,
         interface.empty() ? "" : pci_address_of_interface(interface, root_)});
  }

  void add_block_device(const fs::path& device, int depth) {
    if (depth > max_stack_depth || device.empty()) return;
    const std::string name = device.filename();
    if (sysfs_exists(device / "partition")) {
      layers_.push_back({depth, "partition", name});
      return add_block_device(device.parent_path(), depth + 1);
    }
    if (sysfs_exists(device / "loop")) {
      const std::string file = read_sysfs_text(device / "loop/backing_file");
      layers_.push_back({depth, "loop", name, file});
      return add_mount_under(file, nullptr, depth + 1);
    }
    if (sysfs_exists(device / "md")) {
      layers_.push_back({depth, "md", name, read_sysfs_text(device / "md/level")});
    } else if (sysfs_exists(device / "dm")) {
      const std::string uuid = read_sysfs_text(device / "dm/uuid");
      const std::string use =
          uuid.find('-') == std::string::npos ? "" : std::string(split(uuid, '-')[0]) + ' ';
      layers_.push_back({depth, "dm", name, use + read_sysfs_text(device / "dm/name")});
    } else {
      return add_disk(device, depth);
    }
    for (const fs::path& under : sorted_entries(device / "slaves")) {
      add_block_device(canonical_or_empty(under), depth + 1);
    }
  }

  void add_disk(const fs::path& disk, int depth) {
    const std::string name = disk.filename();
    const fs::path owner = disk.parent_path();
    const bool is_multipath = owner.filename().native().starts_with("nvme-subsys");
    layers_.push_back({depth, "disk", name, is_multipath ? "multipath" : ""});
    if (is_multipath) {
      auto paths = sorted_entries(disk / "multipath");
      for (fs::path& path : paths) path = canonical_or_empty(path).parent_path();
      // Before Linux 6.15 only the subsystem has links.
      for (const fs::path& controller : paths.empty() ? sorted_entries(owner, "nvme") : paths) {
        if (sysfs_exists(controller / "transport"))
          add_controller(canonical_or_empty(controller), depth + 1);
      }
    } else if (sysfs_exists(owner / "transport")) {
      add_controller(owner, depth + 1);
    } else if (const std::string address = pci_address_above(disk); !address.empty()) {
      const bool is_virtio = disk.native().find("/virtio") != std::string::npos;
      const char* other = name.starts_with("sd") ? "scsi" : "other";
      layers_.push_back({depth + 1, "controller", "", "", is_virtio ? "virtio" : other, address});
    }
  }

  void add_controller(const fs::path& controller, int depth) {
    const std::string transport = read_sysfs_text(controller / "transport");
    layers_.push_back({depth, "controller", controller.filename(),
                       read_sysfs_text(controller / "model"), transport,
                       transport == "pcie" ? pci_address_above(controller) : ""});
    if (transport != "rdma" && transport != "tcp") return;
    const std::string address = read_sysfs_text(controller / "address");
    add_server(value_in(address, "traddr"), transport, value_in(address, "host_iface"), depth + 1);
  }

  const fs::path root_;
  const std::vector<node::Mount> mounts_;
  std::vector<StorageLayer> layers_;
};

}  // namespace

StorageFacts probe_storage(const fs::path& path, const fs::path& root) {
  return StorageWalker(root).from(path);
}

}  // namespace headrace::tools::doctor
