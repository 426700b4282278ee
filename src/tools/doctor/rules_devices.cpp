// Rules for single devices: link speed, IOMMU, BAR1, temperature and interrupts.
#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <set>

#include "tools/doctor/rules.hpp"
#include "util/arithmetic.hpp"
#include "util/text.hpp"

namespace headrace::tools::doctor {
namespace {

// One device's result in a check. It has passed if neither member is set.
struct Outcome {
  bool is_unknown = false;
  std::optional<Reason> problem;
};

const Outcome unknown_outcome{true};
Outcome problem(Reason reason) { return {false, std::move(reason)}; }

struct DeviceCheck {
  const char* code;
  const char* subject;
  const char* pass_message;
};

void check_each(Analysis& analysis, const DeviceCheck& check, const PciNodes& nodes,
                const std::function<Outcome(const PciNode&)>& check_device) {
  PciNodes unknown;
  bool all_passed = !nodes.empty();
  for (const PciNode* node : nodes) {
    const Outcome outcome = check_device(*node);
    if (outcome.is_unknown) unknown.push_back(node);
    if (outcome.problem) analysis.warn(*outcome.problem);
    all_passed &= !outcome.is_unknown && !outcome.problem;
  }
  if (all_passed) analysis.pass(check.code, check.pass_message);
  if (unknown.empty()) return;
  analysis.unknown(
      {check.code, fmt::format("{} is not known for {}.", check.subject, labels_of(unknown)), ""});
}

// The lower end of every link above `devices`: the devices themselves and the switches over them.
PciNodes link_ends(const Analysis& analysis, const PciNodes& devices) {
  std::set<const PciNode*> ends(devices.begin(), devices.end());
  for (const PciNode* device : devices) {
    const PciNodes path = analysis.tree.path_to_root(*device);
    for (std::size_t i = 2; i + 1 < path.size() && path[i + 1]->kind == "bridge"; i += 2) {
      if (!is_emulated(*path[i])) ends.insert(path[i]);
    }
  }
  return {ends.begin(), ends.end()};
}

Outcome check_link(const Analysis& analysis, const PciNode& node) {
  if (is_emulated(node) || !node.speed || !node.width || !node.max_speed || !node.max_width)
    return unknown_outcome;
  const PciNode* port = analysis.tree.parent(node);
  const bool port_is_real =
      port != nullptr && !is_emulated(*port) && port->max_speed && port->max_width;
  const double port_speed = port_is_real ? *port->max_speed : *node.max_speed;
  const int port_width = port_is_real ? *port->max_width : *node.max_width;
  const bool is_narrow = *node.width < std::min(*node.max_width, port_width);
  const bool is_slow = *node.speed < std::min(*node.max_speed, port_speed);
  const bool may_be_idle = node.kind == "gpu" && (node.address != analysis.facts.trial.gpu ||
                                                  !analysis.facts.trial.copy_rate);
  const std::string state =
      fmt::format("The link of {} runs at {:g} GT/s x{}, of its {:g} GT/s x{}", label_of(node),
                  *node.speed, *node.width, *node.max_speed, *node.max_width);
  if (is_narrow || (is_slow && !may_be_idle)) {
    return problem(
        {"link_downtrained", state + '.',
         "Reseat it, and check its riser or cable and the slot's settings in the firmware."});
  }
  if (is_slow) return unknown_outcome;
  if (port_speed >= *node.max_speed && port_width >= *node.max_width) return {};
  return problem({"slot_too_small", state + ", which is all that its slot has.",
                  "Move it to a faster slot, if there is one."});
}

// NVIDIA requires IOMMU translation to be off on x86, and on for Grace.
Outcome check_iommu(const HostFacts& host, const PciNode& node) {
  // A virtual machine cannot see its host's IOMMU.
  if (node.iommu.empty() || (node.iommu == "off" && host.is_virtual != false))
    return unknown_outcome;
  const bool translates = node.iommu.starts_with("DMA");
  if (host.architecture == "aarch64") {
    if (translates) return {};
    return problem({"iommu_passthrough", "The IOMMU does not translate, which DMA on Grace needs.",
                    "Boot with iommu.passthrough=0."});
  }
  if (!translates) return {};
  return problem({"iommu_translates",
                  "The IOMMU translates addresses, which slows DMA between devices or stops it.",
                  "Boot with intel_iommu=off or amd_iommu=off, or at least with iommu=pt."});
}

Outcome check_bar1(const PciNode& gpu) {
  if (!gpu.largest_bar) return unknown_outcome;
  if (*gpu.largest_bar > 256 * MiB) return {};
  return problem({"small_bar1",
                  fmt::format("The BAR1 of {} is only {}, and all DMA has to fit through it.",
                              label_of(gpu), format_bytes(*gpu.largest_bar)),
                  "Turn on Above 4G Decoding and Resizable BAR in the firmware."});
}

Outcome check_temperature(const PciNode& drive) {
  constexpr double default_limit = 70;
  if (!drive.temperature) return unknown_outcome;
  const double limit = drive.temperature_limit.value_or(default_limit);
  if (*drive.temperature < limit - 5) return {};
  return problem({"drive_hot",
                  fmt::format("The {} is at {:.0f} C, and slows itself from about {:.0f}.",
                              label_of(drive), *drive.temperature, limit),
                  "Give it more air."});
}

Outcome check_interrupts(const PciNode& device) {
  if (!device.interrupts || !device.interrupt_cpus) return unknown_outcome;
  const char* fix = "Spread them over the CPUs of its NUMA node, by irqbalance or /proc/irq.";
  if (*device.interrupts > 2 && *device.interrupt_cpus == 1) {
    return problem({"interrupts_crowded",
                    fmt::format("One CPU serves all {} interrupts of {}.", *device.interrupts,
                                label_of(device)),
                    fix});
  }
  if (!device.has_local_interrupts) return unknown_outcome;
  if (*device.has_local_interrupts) return {};
  return problem(
      {"interrupts_remote",
       fmt::format("Only CPUs of another NUMA node serve the interrupts of {}.", label_of(device)),
       fix});
}

}  // namespace

void evaluate_devices(Analysis& analysis) {
  if (analysis.facts.is_topology_only) {
    return analysis.unknown({"not_exported",
                             "An export does not hold the mounts, the drivers, the IOMMU, BAR1, "
                             "temperatures, interrupts, or whether links have trained fully.",
                             "Run 'headrace doctor PATH --capture FILE' on that machine."});
  }
  PciNodes all = analysis.gpus;
  std::ranges::copy(analysis.sources, std::back_inserter(all));
  PciNodes drives = analysis.sources;
  std::erase_if(drives, [](const PciNode* node) { return node->kind != "drive"; });
  const HostFacts host = analysis.facts.host.value_or(HostFacts());

  check_each(
      analysis, {"links", "The link's speed under load", "The links run at full speed and width."},
      link_ends(analysis, all), [&](const PciNode& node) { return check_link(analysis, node); });
  check_each(analysis, {"iommu", "The state of the IOMMU", "The IOMMU is set as DMA needs."}, all,
             [&](const PciNode& node) { return check_iommu(host, node); });
  check_each(analysis, {"bar1", "The size of BAR1", "BAR1 is large."}, analysis.gpus, check_bar1);
  check_each(analysis, {"temperature", "The temperature", "The drives are cool."}, drives,
             check_temperature);
  check_each(analysis,
             {"interrupts", "Interrupt affinity", "The storage's interrupts are served near it."},
             analysis.sources, check_interrupts);
}

}  // namespace headrace::tools::doctor
