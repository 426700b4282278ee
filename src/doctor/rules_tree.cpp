// How the GPUs and the sources of data lie to each other.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "rules.hpp"

namespace headrace::checkup {
namespace {

void judge_virtual_tree(Case& at) {
  if (at.tree.is_flattened()) {
    at.unknown({"flattened_topology",
                "A hypervisor has flattened this tree: GPUs hang straight from a host bridge. So "
                "same_root proves nothing about the real wiring, and switches, uplinks and ACS are "
                "hidden.",
                "Measure each pair with 'headrace bench', or ask the provider for the wiring."});
  } else {
    at.unknown({"emulated_bridges",
                "A hypervisor emulates these bridges. They may mirror the real wiring, but their "
                "link rates and ACS are made up.",
                "Measure with 'headrace bench'."});
  }
}

// The two ways of a link are apart: GPUs take from it, and drives and NICs give to it.
void judge_uplinks(Case& at) {
  Nodes givers = at.tree.of_kind("drive");
  std::ranges::copy(at.tree.of_kind("nic"), std::back_inserter(givers));
  const std::size_t findings = at.findings.size();
  Nodes unread;
  for (const Node* bridge : at.tree.of_kind("bridge")) {
    const Nodes& below = at.tree.children(*bridge);
    if (!at.tree.is_switch(*bridge)) continue;
    const auto uplink = at.tree.link_rate(*bridge);
    bool is_known = uplink.has_value();
    for (const auto& [who, devices] : {std::pair("GPUs", at.gpus), {"drives and NICs", givers}}) {
      double wanted = 0;
      for (const Node* port : below) {
        const auto rate = at.tree.capacity(*port, devices);
        wanted += rate.value_or(0);
        is_known &= rate || devices.empty();
      }
      if (!uplink || wanted <= 1.1 * *uplink) continue;
      at.warn({"uplink_oversubscribed",
               fmt::format("The {} under {} can move {}, but share an uplink of {}.", who,
                           label_of(*bridge), format_rate(wanted), format_rate(*uplink)),
               "Give each GPU a drive or NIC on its own switch, where DMA avoids the uplink."});
    }
    if (!is_known) unread.push_back(bridge);
  }
  if (!unread.empty()) {
    at.unknown(
        {"uplinks", fmt::format("The rate of a link at {} is not known.", labels_of(unread)), ""});
  } else if (at.findings.size() == findings) {
    at.pass("uplinks", "No switch's uplink is oversubscribed.");
  }
}

// The ports that DMA passes from a source to a GPU on its switch.
std::set<const Node*> ports_between(const Case& at) {
  std::set<const Node*> between;
  for (const Node* gpu : at.gpus) {
    for (const Node* source : at.sources) {
      const Node* top = &at.tree.common_ancestor(*gpu, *source);
      if (top->kind != "bridge") continue;
      for (const Node* end : {gpu, source}) {
        for (const Node* up = end; up != top; up = at.tree.parent(*up)) {
          if (up->kind == "bridge") between.insert(up);
        }
      }
    }
  }
  return between;
}

void judge_acs(Case& at) {
  constexpr unsigned redirects = 0x04 | 0x08 | 0x20;  // requests, completions, and egress control
  const auto between = ports_between(at);
  Nodes on;
  Nodes unread;
  for (const Node* bridge : between) {
    if (!bridge->acs) unread.push_back(bridge);
    if ((bridge->acs.value_or(0) & redirects) != 0) on.push_back(bridge);
  }
  if (!on.empty()) {
    at.warn({"acs_on",
             fmt::format("ACS is on at {}, so DMA from a drive to a GPU detours through the CPU.",
                         labels_of(on)),
             fmt::format("Turn ACS off in the firmware, or for each as by 'setpci -s {} "
                         "ECAP_ACS+0x6.w=0000'. Do not if devices are passed to virtual machines.",
                         on[0]->address)});
  }
  if (!unread.empty()) {
    at.unknown({"acs", fmt::format("ACS cannot be read at {}.", labels_of(unread)),
                "Run 'headrace doctor' as root on that machine."});
  }
  if (on.empty() && unread.empty()) {
    at.pass("acs", between.empty()
                       ? "No switch lies between a GPU and the storage, so ACS changes nothing."
                       : "ACS does not redirect between the GPUs and the storage.");
  }
}

void judge_numa(Case& at) {
  if (at.facts.numa_nodes == 1) return at.pass("numa", "There is one NUMA node.");
  const auto is_placed = [](const Node* node) { return node->numa.has_value(); };
  if (at.sources.empty() || !std::ranges::all_of(at.gpus, is_placed) ||
      !std::ranges::all_of(at.sources, is_placed)) {
    return at.unknown(
        {"numa", "It is not known on which NUMA nodes the GPUs and the storage are.", ""});
  }
  Nodes far;
  for (const Node* gpu : at.gpus) {
    if (std::ranges::count(at.sources, gpu->numa, &Node::numa) == 0) far.push_back(gpu);
  }
  if (far.empty()) return at.pass("numa", "Every GPU has some of the storage on its NUMA node.");
  at.warn({"numa_remote",
           fmt::format(
               "The storage is on another NUMA node than {}, so its bytes cross the CPUs' link.",
               labels_of(far)),
           "Keep each GPU's data on a drive of its own node, where it has one."});
}

}  // namespace

void judge_tree(Case& at) {
  if (at.facts.nodes.size() < 2) {
    return at.unknown(
        {"topology", "No PCI device is in sight, so the tree is not known.",
         at.facts.is_topology_only ? "Export it with 'lstopo --whole-io --of xml'." : ""});
  }
  if (at.gpus.empty()) {
    if (at.facts.is_topology_only) at.block({"no_gpu", "The topology has no NVIDIA GPU.", ""});
    if (!at.facts.trial.gpu.empty())
      at.unknown({"topology", "The GPU is not in the PCIe tree.", ""});
    return;
  }
  if (!at.tree.is_real()) {
    judge_virtual_tree(at);
  } else {
    judge_uplinks(at);
    if (!at.sources.empty()) judge_acs(at);
  }
  if (at.sources.empty()) {
    at.unknown(
        {"placement", "No drive or NIC in the tree is known to hold or carry the data.", ""});
  }
  judge_numa(at);
}

}  // namespace headrace::checkup
