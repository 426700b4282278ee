#include "tools/doctor/tree.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

namespace headrace::tools::doctor {
namespace {

// PCIe uses 8b/10b encoding up to 5 GT/s, and 128b/130b from 8 GT/s.
double rate_of_link(double speed, int width) {
  return speed * 1e9 / 8 * (speed < 8 ? 0.8 : 128.0 / 130) * width;
}

// Amazon EBS volumes appear as NVMe drives, but are reached over a network.
bool is_remote(const PciNode& drive) { return drive.id == "1d0f:8061" || drive.id == "1d0f:0065"; }

}  // namespace

std::string_view relation_name(Relation relation) {
  constexpr std::array names{"same_switch", "same_root", "same_socket", "cross_socket"};
  return names.at(static_cast<std::size_t>(relation));
}

std::string label_of(const PciNode& node) {
  const std::map<std::string, std::string> words{
      {"gpu", "GPU"}, {"nic", "NIC"}, {"other", "controller"}, {"host_bridge", "host bridge"}};
  const std::string& word = words.contains(node.kind) ? words.at(node.kind) : node.kind;
  const std::string& name = node.address.empty() ? node.name : node.address;
  return name.empty() ? word : word + ' ' + name;
}

std::string labels_of(const PciNodes& nodes) {
  constexpr std::size_t max_listed = 3;
  std::string text;
  for (std::size_t i = 0; i < std::min(max_listed, nodes.size()); ++i) {
    const char* separator = i + 1 == nodes.size() ? " and " : ", ";
    text += (i == 0 ? "" : separator) + label_of(*nodes[i]);
  }
  return nodes.size() > max_listed ? fmt::format("{} and {} more", text, nodes.size() - max_listed)
                                   : text;
}

std::string format_link_rate(double bytes_per_second) {
  return fmt::format("{:.{}f} GB/s", bytes_per_second / 1e9, bytes_per_second < 1e9 ? 2 : 1);
}

bool is_emulated(const PciNode& node) {
  if (node.kind == "drive") return node.id == "1b36:0010";  // QEMU's
  // Amazon, QEMU, Microsoft, Google and VMware; and the TI switch that QEMU imitates.
  constexpr std::array vendors{"1d0f:", "1b36:", "1414:", "1ae0:", "15ad:", "104c:823"};
  return node.kind == "bridge" && std::ranges::any_of(vendors, [&](const char* vendor) {
           return node.id.starts_with(vendor);
         });
}

PciTree::PciTree(std::span<const PciNode> nodes) : nodes_(nodes), children_(nodes.size()) {
  for (const PciNode& node : nodes) {
    if (node.parent >= 0) children_[static_cast<std::size_t>(node.parent)].push_back(&node);
  }
}

PciNodes PciTree::of_kind(std::string_view kind) const {
  PciNodes found;
  for (const PciNode& node : nodes_) {
    if (node.kind == kind) found.push_back(&node);
  }
  std::ranges::sort(found, {}, &PciNode::address);
  return found;
}

const PciNode* PciTree::find(std::string_view address) const {
  const auto found = std::ranges::find(nodes_, address, &PciNode::address);
  return address.empty() || found == nodes_.end() ? nullptr : &*found;
}

const PciNode* PciTree::parent(const PciNode& node) const {
  return node.parent < 0 ? nullptr : &nodes_[static_cast<std::size_t>(node.parent)];
}

const PciNodes& PciTree::children(const PciNode& node) const {
  return children_[static_cast<std::size_t>(&node - nodes_.data())];
}

bool PciTree::is_flattened() const {
  return std::ranges::any_of(of_kind("gpu"), [&](const PciNode* gpu) {
    return gpu->parent >= 0 && parent(*gpu)->kind != "bridge";
  });
}

bool PciTree::is_real() const {
  return !is_flattened() && std::ranges::none_of(nodes_, is_emulated);
}

bool PciTree::is_switch(const PciNode& node) const {
  return node.kind == "bridge" && std::ranges::count(children(node), "bridge", &PciNode::kind) > 1;
}

PciNodes PciTree::path_to_root(const PciNode& node) const {
  PciNodes path;
  for (const PciNode* step = &node; step != nullptr; step = parent(*step)) path.push_back(step);
  return path;
}

const PciNode& PciTree::common_ancestor(const PciNode& a, const PciNode& b) const {
  const PciNodes from_a = path_to_root(a);
  return **std::ranges::find_first_of(from_a, path_to_root(b));
}

Relation PciTree::relation(const PciNode& a, const PciNode& b) const {
  const std::string& kind = common_ancestor(a, b).kind;
  if (kind == "bridge") return Relation::same_switch;
  if (kind == "host_bridge") return Relation::same_root;
  return kind == "package" ? Relation::same_socket : Relation::cross_socket;
}

std::optional<double> PciTree::link_rate(const PciNode& node) const {
  if (is_emulated(node)) return std::nullopt;
  // A port shares its link with the device plugged into it.
  const PciNodes& below = children(node);
  const PciNode& end = below.size() == 1 && below[0]->kind == "gpu" ? *below[0] : node;
  if (end.kind == "gpu" && end.max_speed && end.width && end.parent >= 0) {
    const PciNode& port = *parent(end);
    const double port_speed = is_emulated(port) ? HUGE_VAL : port.max_speed.value_or(HUGE_VAL);
    return rate_of_link(std::min(*end.max_speed, port_speed), *end.width);
  }
  // An idle GPU slows its link, and without sysfs that cannot be told from a slow link.
  constexpr double min_active_rate = 7e9;
  if (end.kind == "gpu" && end.link_rate < min_active_rate) return std::nullopt;
  return node.speed && node.width ? rate_of_link(*node.speed, *node.width) : node.link_rate;
}

double PciTree::flow(const PciNode& top, const PciNodes& devices) const {
  double wanted = std::ranges::find(devices, &top) != devices.end() ? HUGE_VAL : 0;
  for (const PciNode* child : children(top)) wanted += flow(*child, devices);
  return std::min(wanted, link_rate(top).value_or(HUGE_VAL));
}

std::optional<double> PciTree::capacity(const PciNode& top, const PciNodes& devices) const {
  const double rate = flow(top, devices);
  return std::isinf(rate) || devices.empty() ? std::nullopt : std::optional(rate);
}

GpuDrivePair PciTree::pair(const PciNode& gpu, const PciNode& drive) const {
  return {gpu.address, drive.address, std::string(relation_name(relation(gpu, drive)))};
}

std::vector<GpuDrivePair> PciTree::pairs() const {
  std::vector<GpuDrivePair> all;
  const PciNodes drives = of_kind("drive");
  for (const PciNode* gpu : of_kind("gpu")) {
    for (const PciNode* drive : drives) all.push_back(pair(*gpu, *drive));
  }
  return all;
}

std::vector<GpuDrivePair> PciTree::recommended() const {
  std::vector<GpuDrivePair> chosen;
  const PciNodes drives = of_kind("drive");
  if (drives.empty()) return chosen;
  std::map<const PciNode*, int> users;
  for (const PciNode* gpu : of_kind("gpu")) {
    const PciNode* best = std::ranges::min(drives, {}, [&](const PciNode* drive) {
      const auto bridges_shared = std::ssize(path_to_root(common_ancestor(*gpu, *drive)));
      return std::tuple(is_remote(*drive), -bridges_shared, users[drive],
                        -link_rate(*drive).value_or(0));
    });
    ++users[best];
    chosen.push_back(pair(*gpu, *best));
  }
  return chosen;
}

}  // namespace headrace::tools::doctor
