#include "tools/doctor/rules.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "headrace/error.hpp"

namespace headrace::tools::doctor {
namespace {

class TextReport {
 public:
  explicit TextReport(const Analysis& analysis) : analysis_(analysis) {}

  std::string text() && {
    draw_storage();
    if (!analysis_.facts.nodes.empty() && is_visible(analysis_.facts.nodes[0])) {
      heading("PCIe tree");
      draw_node(analysis_.facts.nodes[0], "  ", "  ");
    }
    draw_table();
    draw_checks();
    return std::move(text_);
  }

 private:
  void line(const std::string& content) { text_ += printable(content) + '\n'; }
  void heading(const std::string& title) { text_ += '\n' + title + '\n'; }

  static std::string joined(std::vector<std::string> parts) {
    std::erase(parts, "");
    return fmt::format("{}", fmt::join(parts, ", "));
  }

  void draw_storage() {
    const node::Mount* mount = analysis_.mount();
    if (mount == nullptr) return;
    heading("Storage");
    line("  " + analysis_.facts.path);
    for (const StorageLayer& layer : analysis_.facts.storage->layers) {
      const std::string options = layer.depth == 0 ? mount->options : "";
      line(std::string(4 + 2 * static_cast<std::size_t>(layer.depth), ' ') +
           joined({layer.name.empty() ? layer.kind : layer.kind + ' ' + layer.name, layer.detail,
                   layer.transport, layer.address, options}));
    }
    const TrialFacts& trial = analysis_.facts.trial;
    if (trial.storage_rate)
      line(fmt::format("  {} reads at {}", trial.file, format_link_rate(*trial.storage_rate)));
  }

  bool is_source(const PciNode& node) const {
    return std::ranges::count(analysis_.sources, &node) > 0;
  }

  PciNodes visible_children(const PciNode& node) const {
    PciNodes children = analysis_.tree.children(node);
    std::erase_if(children, [&](const PciNode* child) { return !is_visible(*child); });
    return children;
  }

  bool is_visible(const PciNode& node) const {
    const auto shows = [&](const PciNode* child) { return is_visible(*child); };
    return node.kind == "gpu" || node.kind == "drive" || node.kind == "nic" || is_source(node) ||
           std::ranges::any_of(analysis_.tree.children(node), shows);
  }

  // Draws a subtree. A bridge with a single child is skipped, but the slowest link along the
  // skipped chain is the one shown.
  void draw_node(const PciNode& first, const std::string& lead, const std::string& indent) {
    const PciNode* node = &first;
    auto slowest = analysis_.tree.link_rate(first);
    while (node->kind == "bridge" && visible_children(*node).size() == 1) {
      node = visible_children(*node)[0];
      const auto rate = analysis_.tree.link_rate(*node);
      if (rate && (!slowest || rate < slowest)) slowest = rate;
    }
    const bool names_numa =
        node->numa && node->kind == "host_bridge" && analysis_.facts.numa_nodes > 1;
    line(lead +
         joined({analysis_.tree.is_switch(*node) ? "switch " + node->address : label_of(*node),
                 node->address.empty() ? "" : node->name, joined(node->system_names),
                 slowest ? format_link_rate(*slowest) : "",
                 names_numa ? fmt::format("NUMA node {}", *node->numa) : "",
                 is_source(*node) && !analysis_.facts.is_topology_only ? "serves the path" : ""}));
    const PciNodes children = visible_children(*node);
    for (const PciNode* child : children) {
      const bool is_last = child == children.back();
      draw_node(*child, indent + (is_last ? "`- " : "|- "), indent + (is_last ? "   " : "|  "));
    }
  }

  void draw_table() {
    const PciNodes drives = analysis_.tree.of_kind("drive");
    const auto recommended = analysis_.tree.recommended();
    if (recommended.empty()) return;
    heading("GPUs by drives; * marks the drive that each should use");
    constexpr std::size_t columns = 5;
    for (std::size_t first = 0; first < drives.size(); first += columns) {
      const auto some = std::span(drives).subspan(first, std::min(columns, drives.size() - first));
      std::string row = fmt::format("  {:<14}", "GPU");
      for (const PciNode* drive : some) row += fmt::format("{:>15}", drive->address);
      line(row);
      for (std::size_t i = 0; i < analysis_.gpus.size(); ++i) {
        row = fmt::format("  {:<14}", analysis_.gpus[i]->address);
        for (const PciNode* drive : some) {
          row += fmt::format(
              "{:>15}",
              std::string(drive->address == recommended[i].drive ? "*" : "")
                  .append(relation_name(analysis_.tree.relation(*analysis_.gpus[i], *drive))));
        }
        line(row);
      }
    }
  }

  void draw_checks() {
    if (!analysis_.findings.empty()) heading("Findings");
    for (const Finding& finding : analysis_.findings) {
      line(fmt::format("  {:<8} {} [{}]", finding.severity, finding.message, finding.code));
      if (!finding.fix.empty()) line(fmt::format("  {:<8} {}", "", finding.fix));
    }
    if (!analysis_.passed.empty()) heading("Passed");
    for (const Reason& check : analysis_.passed) line("  " + check.message);
  }

  const Analysis& analysis_;
  std::string text_;
};

}  // namespace

std::string format_analysis(const Analysis& analysis) { return TextReport(analysis).text(); }

}  // namespace headrace::tools::doctor
