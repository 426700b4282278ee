// Rules for where the GPUs and the storage lie in the PCIe tree: uplinks, ACS and NUMA.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "tools/doctor/rules.hpp"

namespace headrace::tools::doctor {
namespace {

void check_virtual_tree(Analysis& analysis) {
  if (analysis.tree.is_flattened()) {
    analysis.unknown(
        {"flattened_topology",
         "A hypervisor has flattened this tree: GPUs hang straight from a host bridge. So "
         "same_root proves nothing about the real wiring, and switches, uplinks and ACS are "
         "hidden.",
         "Measure each pair with 'headrace bench', or ask the provider for the wiring."});
  } else {
    analysis.unknown(
        {"emulated_bridges",
         "A hypervisor emulates these bridges. They may mirror the real wiring, but their "
         "link rates and ACS are made up.",
         "Measure with 'headrace bench'."});
  }
}

// Checks each direction of a switch's uplink separately: GPUs receive, and drives and NICs send.
void check_uplinks(Analysis& analysis) {
  PciNodes senders = analysis.tree.of_kind("drive");
  std::ranges::copy(analysis.tree.of_kind("nic"), std::back_inserter(senders));
  const std::size_t findings = analysis.findings.size();
  PciNodes unknown;
  for (const PciNode* bridge : analysis.tree.of_kind("bridge")) {
    const PciNodes& below = analysis.tree.children(*bridge);
    if (!analysis.tree.is_switch(*bridge)) continue;
    const auto uplink = analysis.tree.link_rate(*bridge);
    bool is_known = uplink.has_value();
    for (const auto& [who, devices] :
         {std::pair("GPUs", analysis.gpus), {"drives and NICs", senders}}) {
      double wanted = 0;
      for (const PciNode* port : below) {
        const auto rate = analysis.tree.capacity(*port, devices);
        wanted += rate.value_or(0);
        is_known &= rate || devices.empty();
      }
      if (!uplink || wanted <= 1.1 * *uplink) continue;
      analysis.warn(
          {"uplink_oversubscribed",
           fmt::format("The {} under {} can move {}, but share an uplink of {}.", who,
                       label_of(*bridge), format_link_rate(wanted), format_link_rate(*uplink)),
           "Give each GPU a drive or NIC on its own switch, where DMA avoids the uplink."});
    }
    if (!is_known) unknown.push_back(bridge);
  }
  if (!unknown.empty()) {
    analysis.unknown(
        {"uplinks", fmt::format("The rate of a link at {} is not known.", labels_of(unknown)), ""});
  } else if (analysis.findings.size() == findings) {
    analysis.pass("uplinks", "No switch's uplink is oversubscribed.");
  }
}

// The bridges that DMA crosses between a source and a GPU on the same switch.
std::set<const PciNode*> ports_between(const Analysis& analysis) {
  std::set<const PciNode*> between;
  for (const PciNode* gpu : analysis.gpus) {
    for (const PciNode* source : analysis.sources) {
      const PciNode* top = &analysis.tree.common_ancestor(*gpu, *source);
      if (top->kind != "bridge") continue;
      for (const PciNode* end : {gpu, source}) {
        for (const PciNode* up = end; up != top; up = analysis.tree.parent(*up)) {
          if (up->kind == "bridge") between.insert(up);
        }
      }
    }
  }
  return between;
}

void check_acs(Analysis& analysis) {
  constexpr unsigned redirects = 0x04 | 0x08 | 0x20;  // requests, completions, and egress control
  const auto between = ports_between(analysis);
  PciNodes on;
  PciNodes unknown;
  for (const PciNode* bridge : between) {
    if (!bridge->acs) unknown.push_back(bridge);
    if ((bridge->acs.value_or(0) & redirects) != 0) on.push_back(bridge);
  }
  if (!on.empty()) {
    analysis.warn(
        {"acs_on",
         fmt::format("ACS is on at {}, so DMA from a drive to a GPU detours through the CPU.",
                     labels_of(on)),
         fmt::format("Turn ACS off in the firmware, or for each as by 'setpci -s {} "
                     "ECAP_ACS+0x6.w=0000'. Do not if devices are passed to virtual machines.",
                     on[0]->address)});
  }
  if (!unknown.empty()) {
    analysis.unknown({"acs", fmt::format("ACS cannot be read at {}.", labels_of(unknown)),
                      "Run 'headrace doctor' as root on that machine."});
  }
  if (on.empty() && unknown.empty()) {
    analysis.pass("acs",
                  between.empty()
                      ? "No switch lies between a GPU and the storage, so ACS changes nothing."
                      : "ACS does not redirect between the GPUs and the storage.");
  }
}

void check_numa(Analysis& analysis) {
  if (analysis.facts.numa_nodes == 1) return analysis.pass("numa", "There is one NUMA node.");
  const auto is_placed = [](const PciNode* node) { return node->numa.has_value(); };
  if (analysis.sources.empty() || !std::ranges::all_of(analysis.gpus, is_placed) ||
      !std::ranges::all_of(analysis.sources, is_placed)) {
    return analysis.unknown(
        {"numa", "It is not known on which NUMA nodes the GPUs and the storage are.", ""});
  }
  PciNodes far;
  for (const PciNode* gpu : analysis.gpus) {
    if (std::ranges::count(analysis.sources, gpu->numa, &PciNode::numa) == 0) far.push_back(gpu);
  }
  if (far.empty())
    return analysis.pass("numa", "Every GPU has some of the storage on its NUMA node.");
  analysis.warn(
      {"numa_remote",
       fmt::format(
           "The storage is on another NUMA node than {}, so its bytes cross the CPUs' link.",
           labels_of(far)),
       "Keep each GPU's data on a drive of its own node, where it has one."});
}

}  // namespace

void evaluate_tree(Analysis& analysis) {
  if (analysis.facts.nodes.size() < 2) {
    return analysis.unknown(
        {"topology", "No PCI device is in sight, so the tree is not known.",
         analysis.facts.is_topology_only ? "Export it with 'lstopo --whole-io --of xml'." : ""});
  }
  if (analysis.gpus.empty()) {
    if (analysis.facts.is_topology_only)
      analysis.block({"no_gpu", "The topology has no NVIDIA GPU.", ""});
    if (!analysis.facts.trial.gpu.empty())
      analysis.unknown({"topology", "The GPU is not in the PCIe tree.", ""});
    return;
  }
  if (!analysis.tree.is_real()) {
    check_virtual_tree(analysis);
  } else {
    check_uplinks(analysis);
    if (!analysis.sources.empty()) check_acs(analysis);
  }
  if (analysis.sources.empty()) {
    analysis.unknown(
        {"placement", "No drive or NIC in the tree is known to hold or carry the data.", ""});
  }
  check_numa(analysis);
}

}  // namespace headrace::tools::doctor
