// Each GPU and source of data by itself.
#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <set>

#include "arithmetic.hpp"
#include "headrace/detail/sizes.hpp"
#include "rules.hpp"

namespace headrace::checkup {
namespace {

// One device's result in a check. With neither member set, it has passed.
struct Outcome {
  bool is_unknown = false;
  std::optional<Reason> trouble;
};

const Outcome not_known{true};
Outcome trouble(Reason reason) { return {false, std::move(reason)}; }

struct Check {
  const char* code;
  const char* subject;
  const char* all_is_well;
};

void check_each(Case& at, const Check& check, const Nodes& nodes,
                const std::function<Outcome(const Node&)>& examine) {
  Nodes unread;
  bool is_well = !nodes.empty();
  for (const Node* node : nodes) {
    const Outcome outcome = examine(*node);
    if (outcome.is_unknown) unread.push_back(node);
    if (outcome.trouble) at.warn(*outcome.trouble);
    is_well &= !outcome.is_unknown && !outcome.trouble;
  }
  if (is_well) at.pass(check.code, check.all_is_well);
  if (unread.empty()) return;
  at.unknown(
      {check.code, fmt::format("{} is not known for {}.", check.subject, labels_of(unread)), ""});
}

// The devices, and the switches above them: the lower end of every link on their way.
Nodes link_ends(const Case& at, const Nodes& devices) {
  std::set<const Node*> ends(devices.begin(), devices.end());
  for (const Node* device : devices) {
    const Nodes way = at.tree.way_up(*device);
    for (std::size_t i = 2; i + 1 < way.size() && way[i + 1]->kind == "bridge"; i += 2) {
      if (!is_emulated(*way[i])) ends.insert(way[i]);
    }
  }
  return {ends.begin(), ends.end()};
}

Outcome examine_link(const Case& at, const Node& node) {
  if (!node.speed || !node.width || !node.max_speed || !node.max_width) return not_known;
  const Node* port = at.tree.parent(node);
  const bool port_is_real =
      port != nullptr && !is_emulated(*port) && port->max_speed && port->max_width;
  const double port_speed = port_is_real ? *port->max_speed : *node.max_speed;
  const int port_width = port_is_real ? *port->max_width : *node.max_width;
  const bool is_narrow = *node.width < std::min(*node.max_width, port_width);
  const bool is_slow = *node.speed < std::min(*node.max_speed, port_speed);
  const bool may_be_idle =
      node.kind == "gpu" && (node.address != at.facts.trial.gpu || !at.facts.trial.copy_rate);
  const std::string state =
      fmt::format("The link of {} runs at {:g} GT/s x{}, of its {:g} GT/s x{}", label_of(node),
                  *node.speed, *node.width, *node.max_speed, *node.max_width);
  if (is_narrow || (is_slow && !may_be_idle)) {
    return trouble(
        {"link_downtrained", state + '.',
         "Reseat it, and check its riser or cable and the slot's settings in the firmware."});
  }
  if (is_slow) return not_known;
  if (port_speed >= *node.max_speed && port_width >= *node.max_width) return {};
  return trouble({"slot_too_small", state + ", which is all that its slot has.",
                  "Move it to a faster slot, if there is one."});
}

// NVIDIA wants no translation on x86, and no passthrough on Grace.
Outcome examine_iommu(const Host& host, const Node& node) {
  // A guest cannot see its host's.
  if (node.iommu.empty() || (node.iommu == "off" && host.is_virtual != false)) return not_known;
  const bool translates = node.iommu.starts_with("DMA");
  if (host.architecture == "aarch64") {
    if (translates) return {};
    return trouble({"iommu_passthrough", "The IOMMU does not translate, which DMA on Grace needs.",
                    "Boot with iommu.passthrough=0."});
  }
  if (!translates) return {};
  return trouble({"iommu_translates",
                  "The IOMMU translates addresses, which slows DMA between devices or stops it.",
                  "Boot with intel_iommu=off or amd_iommu=off, or at least with iommu=pt."});
}

Outcome examine_bar1(const Node& gpu) {
  if (!gpu.largest_bar) return not_known;
  if (*gpu.largest_bar > 256 * MiB) return {};
  return trouble({"small_bar1",
                  fmt::format("The BAR1 of {} is only {}, and all DMA has to fit through it.",
                              label_of(gpu), format_bytes(*gpu.largest_bar)),
                  "Turn on Above 4G Decoding and Resizable BAR in the firmware."});
}

Outcome examine_temperature(const Node& drive) {
  constexpr double usual_limit = 70;
  if (!drive.temperature) return not_known;
  const double limit = drive.temperature_limit.value_or(usual_limit);
  if (*drive.temperature < limit - 5) return {};
  return trouble({"drive_hot",
                  fmt::format("The {} is at {:.0f} C, and slows itself from about {:.0f}.",
                              label_of(drive), *drive.temperature, limit),
                  "Give it more air."});
}

Outcome examine_interrupts(const Node& device) {
  if (!device.interrupts || !device.interrupt_cpus) return not_known;
  const char* fix = "Spread them over the CPUs of its NUMA node, by irqbalance or /proc/irq.";
  if (*device.interrupts > 2 && *device.interrupt_cpus == 1) {
    return trouble({"interrupts_crowded",
                    fmt::format("One CPU serves all {} interrupts of {}.", *device.interrupts,
                                label_of(device)),
                    fix});
  }
  if (!device.has_local_interrupts) return not_known;
  if (*device.has_local_interrupts) return {};
  return trouble(
      {"interrupts_remote",
       fmt::format("Only CPUs of another NUMA node serve the interrupts of {}.", label_of(device)),
       fix});
}

}  // namespace

void judge_devices(Case& at) {
  if (at.facts.is_topology_only) {
    return at.unknown({"not_exported",
                       "An export does not hold the mounts, the drivers, the IOMMU, BAR1, "
                       "temperatures, interrupts, or whether links have trained fully.",
                       "Run 'headrace doctor PATH --capture FILE' on that machine."});
  }
  Nodes all = at.gpus;
  std::ranges::copy(at.sources, std::back_inserter(all));
  Nodes drives = at.sources;
  std::erase_if(drives, [](const Node* node) { return node->kind != "drive"; });
  const Host host = at.facts.host.value_or(Host());

  check_each(at, {"links", "The link's speed under load", "The links run at full speed and width."},
             link_ends(at, all), [&](const Node& node) { return examine_link(at, node); });
  check_each(at, {"iommu", "The state of the IOMMU", "The IOMMU is set as DMA needs."}, all,
             [&](const Node& node) { return examine_iommu(host, node); });
  check_each(at, {"bar1", "The size of BAR1", "BAR1 is large."}, at.gpus, examine_bar1);
  check_each(at, {"temperature", "The temperature", "The drives are cool."}, drives,
             examine_temperature);
  check_each(at,
             {"interrupts", "Interrupt affinity", "The storage's interrupts are served near it."},
             at.sources, examine_interrupts);
}

}  // namespace headrace::checkup
