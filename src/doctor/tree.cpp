#include "tree.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

namespace headrace::checkup {
namespace {

// Up to 5 GT/s a byte takes ten bits, and from 8 GT/s 130 for every 128.
double rate_of_link(double speed, int width) {
  return speed * 1e9 / 8 * (speed < 8 ? 0.8 : 128.0 / 130) * width;
}

// Amazon's block store looks like a drive, but lies across a network.
bool is_remote(const Node& drive) { return drive.id == "1d0f:8061" || drive.id == "1d0f:0065"; }

}  // namespace

std::string_view name_of(Relation relation) {
  constexpr std::array names{"same_switch", "same_root", "same_socket", "cross_socket"};
  return names.at(static_cast<std::size_t>(relation));
}

std::string label_of(const Node& node) {
  const std::map<std::string, std::string> words{
      {"gpu", "GPU"}, {"nic", "NIC"}, {"other", "controller"}, {"host_bridge", "host bridge"}};
  const std::string& word = words.contains(node.kind) ? words.at(node.kind) : node.kind;
  const std::string& name = node.address.empty() ? node.name : node.address;
  return name.empty() ? word : word + ' ' + name;
}

std::string format_rate(double bytes_per_second) {
  return fmt::format("{:.{}f} GB/s", bytes_per_second / 1e9, bytes_per_second < 1e9 ? 2 : 1);
}

bool is_emulated(const Node& node) {
  // Amazon, QEMU, Microsoft, Google and VMware; and the TI switch that QEMU imitates.
  constexpr std::array makers{"1d0f:", "1b36:", "1414:", "1ae0:", "15ad:", "104c:823"};
  return node.kind == "bridge" &&
         std::ranges::any_of(makers, [&](const char* maker) { return node.id.starts_with(maker); });
}

Tree::Tree(std::span<const Node> nodes) : nodes_(nodes), children_(nodes.size()) {
  for (const Node& node : nodes) {
    if (node.parent >= 0) children_[static_cast<std::size_t>(node.parent)].push_back(&node);
  }
}

Nodes Tree::of_kind(std::string_view kind) const {
  Nodes found;
  for (const Node& node : nodes_) {
    if (node.kind == kind) found.push_back(&node);
  }
  std::ranges::sort(found, {}, &Node::address);
  return found;
}

const Node* Tree::find(std::string_view address) const {
  const auto found = std::ranges::find(nodes_, address, &Node::address);
  return address.empty() || found == nodes_.end() ? nullptr : &*found;
}

const Node* Tree::parent(const Node& node) const {
  return node.parent < 0 ? nullptr : &nodes_[static_cast<std::size_t>(node.parent)];
}

const Nodes& Tree::children(const Node& node) const {
  return children_[static_cast<std::size_t>(&node - nodes_.data())];
}

bool Tree::is_flattened() const {
  return std::ranges::any_of(of_kind("gpu"), [&](const Node* gpu) {
    return gpu->parent >= 0 && parent(*gpu)->kind != "bridge";
  });
}

bool Tree::is_real() const { return !is_flattened() && std::ranges::none_of(nodes_, is_emulated); }

bool Tree::is_switch(const Node& node) const {
  return node.kind == "bridge" && std::ranges::count(children(node), "bridge", &Node::kind) > 1;
}

Nodes Tree::way_up(const Node& node) const {
  Nodes way;
  for (const Node* at = &node; at != nullptr; at = parent(*at)) way.push_back(at);
  return way;
}

const Node& Tree::common_ancestor(const Node& a, const Node& b) const {
  const Nodes from_a = way_up(a);
  return **std::ranges::find_first_of(from_a, way_up(b));
}

Relation Tree::relation(const Node& a, const Node& b) const {
  const std::string& kind = common_ancestor(a, b).kind;
  if (kind == "bridge") return Relation::same_switch;
  if (kind == "host_bridge") return Relation::same_root;
  return kind == "package" ? Relation::same_socket : Relation::cross_socket;
}

std::optional<double> Tree::link_rate(const Node& node) const {
  if (is_emulated(node)) return std::nullopt;
  // A port's link is that of the device in it.
  const Nodes& below = children(node);
  const Node& end = below.size() == 1 && below[0]->kind == "gpu" ? *below[0] : node;
  if (end.kind == "gpu" && end.max_speed && end.width && end.parent >= 0) {
    const Node& port = *parent(end);
    const double most = is_emulated(port) ? HUGE_VAL : port.max_speed.value_or(HUGE_VAL);
    return rate_of_link(std::min(*end.max_speed, most), *end.width);
  }
  // An idle GPU slows its link, and without sysfs that cannot be told from a slow one.
  constexpr double least_working_rate = 7e9;
  if (end.kind == "gpu" && end.link_rate < least_working_rate) return std::nullopt;
  return node.speed && node.width ? rate_of_link(*node.speed, *node.width) : node.link_rate;
}

double Tree::flow(const Node& top, const Nodes& devices) const {
  double wanted = std::ranges::find(devices, &top) != devices.end() ? HUGE_VAL : 0;
  for (const Node* child : children(top)) wanted += flow(*child, devices);
  return std::min(wanted, link_rate(top).value_or(HUGE_VAL));
}

std::optional<double> Tree::capacity(const Node& top, const Nodes& devices) const {
  const double rate = flow(top, devices);
  return std::isinf(rate) || devices.empty() ? std::nullopt : std::optional(rate);
}

GpuDrivePair Tree::pair(const Node& gpu, const Node& drive) const {
  return {gpu.address, drive.address, std::string(name_of(relation(gpu, drive)))};
}

std::vector<GpuDrivePair> Tree::pairs() const {
  std::vector<GpuDrivePair> all;
  const Nodes drives = of_kind("drive");
  for (const Node* gpu : of_kind("gpu")) {
    for (const Node* drive : drives) all.push_back(pair(*gpu, *drive));
  }
  return all;
}

std::vector<GpuDrivePair> Tree::recommended() const {
  std::vector<GpuDrivePair> chosen;
  const Nodes drives = of_kind("drive");
  if (drives.empty()) return chosen;
  std::map<const Node*, int> users;
  for (const Node* gpu : of_kind("gpu")) {
    const Node* best = std::ranges::min(drives, {}, [&](const Node* drive) {
      const auto bridges_shared = std::ssize(way_up(common_ancestor(*gpu, *drive)));
      return std::tuple(is_remote(*drive), -bridges_shared, users[drive],
                        -link_rate(*drive).value_or(0));
    });
    ++users[best];
    chosen.push_back(pair(*gpu, *best));
  }
  return chosen;
}

}  // namespace headrace::checkup
