#include <algorithm>
#include <cstring>
#include <set>

#include "node/system.hpp"
#include "tools/doctor/probes.hpp"

namespace headrace::tools::doctor {
namespace {

template <class Number>
std::optional<Number> positive_in(const fs::path& file) {
  const auto number = read_sysfs_number<Number>(file);
  // A link that is down has the width 0, and a virtual one may have 255.
  return number > 0 && number < 255 ? number : std::nullopt;
}

// Reads a bridge's ACS control word. Without CAP_SYS_ADMIN, `config` ends before the extended
// capabilities, and the result is unset.
std::optional<unsigned> acs_control(const fs::path& device) {
  constexpr std::size_t first = 0x100;
  constexpr std::size_t space = 0x1000;
  constexpr unsigned acs_capability = 0x000d;
  const std::string config = read_small_file(device / "config").value_or("");
  if (config.size() < space) return std::nullopt;
  const auto word_at = [&](std::size_t offset) {
    std::uint32_t word = 0;
    std::memcpy(&word, &config[offset], sizeof word);
    return word;
  };
  // The steps are bounded because a corrupt capability list may loop.
  for (std::size_t at = first, steps = 0; at >= first && at + 8 <= space && steps < 1000; ++steps) {
    const std::uint32_t header = word_at(at);
    if ((header & 0xffffU) == acs_capability) return word_at(at + 4) >> 16U;
    at = header >> 20U & 0xffcU;
  }
  return 0;
}

std::string iommu_of(const fs::path& device, const fs::path& root) {
  if (sysfs_exists(device / "iommu_group")) return read_sysfs_text(device / "iommu_group/type");
  const fs::path groups = root / "sys/kernel/iommu_groups";
  return sysfs_exists(groups) && sorted_entries(groups).empty() ? "off" : "";
}

// The size of a GPU's BAR1. Its index differs between GPUs, but it is always the largest region.
std::optional<std::uint64_t> largest_bar(const fs::path& device) {
  constexpr std::size_t bars = 6;
  const std::string text = read_sysfs_text(device / "resource");
  auto lines = split(text, '\n');
  lines.resize(std::min(lines.size(), bars));
  std::optional<std::uint64_t> largest;
  for (const std::string_view line : lines) {
    const auto words = split(line, ' ');
    if (words.size() < 2 || !words[0].starts_with("0x") || !words[1].starts_with("0x")) continue;
    const auto start = parse_number<std::uint64_t>(words[0].substr(2), 16);
    const auto last = parse_number<std::uint64_t>(words[1].substr(2), 16);
    if (start && last > start) largest = std::max(largest.value_or(0), *last - *start + 1);
  }
  return largest;
}

void probe_temperature(PciNode& node, const fs::path& device) {
  auto sensors = sorted_entries(device / "hwmon");
  for (const fs::path& controller : sorted_entries(device / "nvme")) {
    std::ranges::copy(sorted_entries(controller, "hwmon"), std::back_inserter(sensors));
  }
  for (const fs::path& sensor : sensors) {
    const auto now = read_sysfs_number<double>(sensor / "temp1_input");
    if (!now) continue;
    node.temperature = *now / 1000;
    const auto limit = read_sysfs_number<double>(sensor / "temp1_max");
    if (limit > 0) node.temperature_limit = *limit / 1000;
  }
}

void probe_interrupts(PciNode& node, const fs::path& device, const fs::path& root) {
  std::set<int> cpus;
  int interrupts = 0;
  for (const fs::path& vector : sorted_entries(device / "msi_irqs")) {
    const fs::path irq = root / "proc/irq" / vector.filename();
    auto serving = node::read_cpu_list(irq / "effective_affinity_list");
    if (serving.empty()) serving = node::read_cpu_list(irq / "smp_affinity_list");
    interrupts += serving.empty() ? 0 : 1;
    cpus.insert(serving.begin(), serving.end());
  }
  if (interrupts == 0) return;
  node.interrupts = interrupts;
  node.interrupt_cpus = static_cast<int>(cpus.size());
  const auto local = node::read_cpu_list(device / "local_cpulist");
  if (local.empty()) return;
  node.has_local_interrupts =
      std::ranges::any_of(local, [&](int cpu) { return cpus.contains(cpu); });
}

}  // namespace

void probe_pci(PciNode& node, const fs::path& root) {
  const fs::path device = root / "sys/bus/pci/devices" / node.address;
  if (node.address.empty() || !sysfs_exists(device)) return;
  node.speed = positive_in<double>(device / "current_link_speed");
  node.max_speed = positive_in<double>(device / "max_link_speed");
  node.width = positive_in<int>(device / "current_link_width");
  node.max_width = positive_in<int>(device / "max_link_width");
  if (node.kind == "bridge") {
    node.acs = acs_control(device);
    return;
  }
  node.iommu = iommu_of(device, root);
  if (node.kind == "gpu") {
    node.largest_bar = largest_bar(device);
    return;
  }
  probe_temperature(node, device);
  probe_interrupts(node, device, root);
}

}  // namespace headrace::tools::doctor
