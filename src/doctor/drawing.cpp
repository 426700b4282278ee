#include "drawing.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "headrace/error.hpp"

namespace headrace::checkup {
namespace {

class Page {
 public:
  explicit Page(const Case& at) : at_(at) {}

  std::string text() && {
    draw_storage();
    if (!at_.facts.nodes.empty() && is_shown(at_.facts.nodes[0])) {
      heading("PCIe tree");
      draw_node(at_.facts.nodes[0], "  ", "  ");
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
    const Mount* mount = at_.mount();
    if (mount == nullptr) return;
    heading("Storage");
    line("  " + at_.facts.path);
    for (const Layer& layer : at_.facts.storage->layers) {
      const std::string options = layer.depth == 0 ? mount->options : "";
      line(std::string(4 + 2 * static_cast<std::size_t>(layer.depth), ' ') +
           joined({layer.name.empty() ? layer.kind : layer.kind + ' ' + layer.name, layer.detail,
                   layer.transport, layer.address, options}));
    }
    const Trial& trial = at_.facts.trial;
    if (trial.storage_rate)
      line(fmt::format("  {} reads at {}", trial.file, format_rate(*trial.storage_rate)));
  }

  bool is_source(const Node& node) const { return std::ranges::count(at_.sources, &node) > 0; }

  Nodes shown_children(const Node& node) const {
    Nodes children = at_.tree.children(node);
    std::erase_if(children, [&](const Node* child) { return !is_shown(*child); });
    return children;
  }

  bool is_shown(const Node& node) const {
    const auto shows = [&](const Node* child) { return is_shown(*child); };
    return node.kind == "gpu" || node.kind == "drive" || node.kind == "nic" || is_source(node) ||
           std::ranges::any_of(at_.tree.children(node), shows);
  }

  // A bridge that leads to one thing is left out, but its link may be the slowest.
  void draw_node(const Node& first, const std::string& lead, const std::string& indent) {
    const Node* node = &first;
    auto slowest = at_.tree.link_rate(first);
    while (node->kind == "bridge" && shown_children(*node).size() == 1) {
      node = shown_children(*node)[0];
      const auto rate = at_.tree.link_rate(*node);
      if (rate && (!slowest || rate < slowest)) slowest = rate;
    }
    const bool names_numa = node->numa && node->kind == "host_bridge" && at_.facts.numa_nodes > 1;
    line(lead + joined({at_.tree.is_switch(*node) ? "switch " + node->address : label_of(*node),
                        node->address.empty() ? "" : node->name, joined(node->system_names),
                        slowest ? format_rate(*slowest) : "",
                        names_numa ? fmt::format("NUMA node {}", *node->numa) : "",
                        is_source(*node) && !at_.facts.is_topology_only ? "serves the path" : ""}));
    const Nodes children = shown_children(*node);
    for (const Node* child : children) {
      const bool is_last = child == children.back();
      draw_node(*child, indent + (is_last ? "`- " : "|- "), indent + (is_last ? "   " : "|  "));
    }
  }

  void draw_table() {
    const Nodes drives = at_.tree.of_kind("drive");
    const auto recommended = at_.tree.recommended();
    if (recommended.empty()) return;
    heading("GPUs by drives; * marks the drive that each should use");
    constexpr std::size_t columns = 5;
    for (std::size_t first = 0; first < drives.size(); first += columns) {
      const auto some = std::span(drives).subspan(first, std::min(columns, drives.size() - first));
      std::string row = fmt::format("  {:<14}", "GPU");
      for (const Node* drive : some) row += fmt::format("{:>15}", drive->address);
      line(row);
      for (std::size_t i = 0; i < at_.gpus.size(); ++i) {
        row = fmt::format("  {:<14}", at_.gpus[i]->address);
        for (const Node* drive : some) {
          row +=
              fmt::format("{:>15}", std::string(drive->address == recommended[i].drive ? "*" : "")
                                        .append(name_of(at_.tree.relation(*at_.gpus[i], *drive))));
        }
        line(row);
      }
    }
  }

  void draw_checks() {
    if (!at_.findings.empty()) heading("Findings");
    for (const Finding& finding : at_.findings) {
      line(fmt::format("  {:<8} {} [{}]", finding.severity, finding.message, finding.code));
      if (!finding.fix.empty()) line(fmt::format("  {:<8} {}", "", finding.fix));
    }
    if (!at_.passed.empty()) heading("Passed");
    for (const Reason& check : at_.passed) line("  " + check.message);
  }

  const Case& at_;
  std::string text_;
};

}  // namespace

std::string draw(const Case& at) { return Page(at).text(); }

}  // namespace headrace::checkup
