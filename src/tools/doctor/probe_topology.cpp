#include <hwloc.h>

#include <memory>

#include "node/system.hpp"
#include "tools/doctor/probes.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::tools::doctor {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

Topology new_topology() {
  hwloc_topology_t made = nullptr;
  if (hwloc_topology_init(&made) != 0) throw system_failure("hwloc", "start", errno);
  hwloc_topology_set_io_types_filter(made, HWLOC_TYPE_FILTER_KEEP_ALL);
  // A container's cpuset must not hide a package, and the devices on it.
  hwloc_topology_set_flags(made, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  return {made, hwloc_topology_destroy};
}

// The `kind` of a PCI device. Null unless it is an NVIDIA GPU, or a storage or network controller.
const char* kind_of_device(hwloc_obj_t device) {
  constexpr unsigned nvidia = 0x10de;
  const unsigned type = device->attr->pcidev.class_id;
  if (type >> 8U == 0x03) return device->attr->pcidev.vendor_id == nvidia ? "gpu" : nullptr;
  if (type == 0x0108) return "drive";
  if (type == 0x0207 || type == 0x0c06) return "nic";
  for (hwloc_obj_t child = device->io_first_child; child != nullptr; child = child->next_sibling) {
    if (child->type == HWLOC_OBJ_OS_DEVICE &&
        child->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS)
      return "nic";
  }
  return type >> 8U == 0x01 || type >> 8U == 0x02 ? "other" : nullptr;
}

// One path to a multipath drive has a hidden name, such as nvme2c5n1. Users know it as nvme2n1.
std::string visible_name(std::string name) {
  const std::size_t path = name.starts_with("nvme") ? name.find('c') : std::string::npos;
  if (path != std::string::npos) name.erase(path, name.find('n', path) - path);
  return name;
}

PciNode pci_node(const char* kind, hwloc_obj_t object,
                 const hwloc_obj_attr_u::hwloc_pcidev_attr_s& pci) {
  PciNode node{kind};
  node.address = fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func);
  node.id = fmt::format("{:04x}:{:04x}", pci.vendor_id, pci.device_id);
  if (pci.linkspeed > 0) node.link_rate = static_cast<double>(pci.linkspeed) * 1e9;
  if (const char* name = hwloc_obj_get_info_by_name(object, "PCIDevice")) node.name = name;
  for (hwloc_obj_t child = object->io_first_child; child != nullptr; child = child->next_sibling) {
    if (child->type != HWLOC_OBJ_OS_DEVICE || child->name == nullptr) continue;
    const char* model = hwloc_obj_get_info_by_name(child, "Model");
    if (node.name.empty() && model != nullptr) node.name = model;
    if (node.kind != "gpu") node.system_names.push_back(visible_name(child->name));
  }
  return node;
}

class TreeBuilder {
 public:
  TreeBuilder(hwloc_topology_t topology, Facts& facts) : topology_(topology), nodes_(facts.nodes) {
    facts.numa_nodes = hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE);
    nodes_ = {{"machine"}};
    for (hwloc_obj_t device = nullptr;
         (device = hwloc_get_next_pcidev(topology, device)) != nullptr;) {
      if (const char* kind = kind_of_device(device)) {
        add(device, pci_node(kind, device, device->attr->pcidev));
      }
    }
  }

 private:
  int add(hwloc_obj_t object, PciNode node) {
    node.parent = index_of(object->parent);
    const hwloc_obj* near = object->type == HWLOC_OBJ_PACKAGE
                                ? object
                                : hwloc_get_non_io_ancestor_obj(topology_, object);
    if (hwloc_bitmap_weight(near->nodeset) == 1) node.numa = hwloc_bitmap_first(near->nodeset);
    nodes_.push_back(std::move(node));
    return indices_[object] = static_cast<int>(nodes_.size() - 1);
  }

  // The index of an object's node, which is added if needed. Objects inside a CPU package map to
  // the package, and groups of packages to the machine.
  int index_of(hwloc_obj_t object) {
    if (object == nullptr) return 0;
    if (const auto known = indices_.find(object); known != indices_.end()) return known->second;
    if (object->type == HWLOC_OBJ_PACKAGE) {
      return add(object, {.kind = "package", .name = std::to_string(object->logical_index)});
    }
    if (object->type == HWLOC_OBJ_BRIDGE) {
      const auto& bridge = object->attr->bridge;
      if (bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI) {
        return add(object, pci_node("bridge", object, bridge.upstream.pci));
      }
      return add(object, {.kind = "host_bridge",
                          .address = fmt::format("{:04x}:{:02x}", bridge.downstream.pci.domain,
                                                 bridge.downstream.pci.secondary_bus)});
    }
    // With a single package, hwloc attaches devices to the machine. Attach them to the package.
    if (object->parent == nullptr && hwloc_get_nbobjs_by_type(topology_, HWLOC_OBJ_PACKAGE) == 1) {
      hwloc_obj_t only = hwloc_get_obj_by_type(topology_, HWLOC_OBJ_PACKAGE, 0);
      if (!std::exchange(is_placing_only_package_, true) || indices_.contains(only)) {
        return index_of(only);
      }
    }
    return index_of(object->parent);
  }

  hwloc_topology_t topology_;
  std::vector<PciNode>& nodes_;
  std::map<hwloc_obj_t, int> indices_;
  bool is_placing_only_package_ = false;
};

// Strips comments, a byte order mark and carriage returns, which hwloc's own parser rejects.
std::string plain_xml(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const std::size_t comment = std::min(text.find("<!--"), text.size());
    plain += text.substr(0, comment);
    const std::size_t end = text.find("-->", comment);
    text.remove_prefix(end == std::string_view::npos ? text.size() : end + 3);
  }
  std::erase(plain, '\r');
  return plain.substr(std::min(plain.find("<topology"), plain.size()));
}

}  // namespace

void probe_topology(Facts& facts) {
  const Topology topology = new_topology();
  // These components would start the GPU drivers, and add nothing to the tree.
  for (const auto* component : {"cuda", "nvml", "opencl", "gl", "rsmi", "levelzero"}) {
    hwloc_topology_set_components(topology.get(), HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                  component);
  }
  if (hwloc_topology_load(topology.get()) != 0)
    throw system_failure("hwloc", "read the node", errno);
  const TreeBuilder built(topology.get(), facts);
}

void read_topology(const std::filesystem::path& xml, Facts& facts) {
  const std::string file = xml.string();
  const auto text = read_small_file(xml, 64 * MiB);
  if (!text) throw system_failure(file, "read", errno);
  refuse_utf16(*text, file, ErrorKind::format);
  const std::string plain = plain_xml(*text);
  const Topology topology = new_topology();
  if (plain.empty() ||
      hwloc_topology_set_xmlbuffer(topology.get(), plain.c_str(),
                                   static_cast<int>(plain.size() + 1)) != 0 ||
      hwloc_topology_load(topology.get()) != 0) {
    fail(ErrorKind::format,
         "{}: is not a topology that hwloc {} reads; make one with 'lstopo --whole-io --of xml', "
         "and with hwloc 3 add '--export-xml-flags v2'",
         file, HWLOC_VERSION);
  }
  const TreeBuilder built(topology.get(), facts);
}

}  // namespace headrace::tools::doctor
