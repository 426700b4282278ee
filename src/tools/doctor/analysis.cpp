#include <fmt/core.h>

#include <algorithm>

#include "headrace/error.hpp"
#include "tools/doctor/rules.hpp"

namespace headrace::tools::doctor {
namespace {

PciNodes sources_of(const Facts& facts, const PciTree& tree) {
  if (facts.is_topology_only) return tree.of_kind("drive");
  PciNodes sources;
  if (!facts.storage) return sources;
  for (const StorageLayer& layer : facts.storage->layers) {
    const PciNode* node = tree.find(layer.address);
    if (node != nullptr && std::ranges::count(sources, node) == 0) sources.push_back(node);
  }
  return sources;
}

}  // namespace

Analysis::Analysis(const Facts& node_facts)
    : facts(node_facts), tree(facts.nodes), sources(sources_of(facts, tree)) {}

void Analysis::add(const char* severity, const Reason& reason) {
  const Finding finding{printable(reason.code), severity, printable(reason.message),
                        printable(reason.fix)};
  if (std::ranges::count(findings, finding.message, &Finding::message) == 0) {
    findings.push_back(finding);
  }
}

void Analysis::block(const Reason& reason) { add("blocker", reason); }
void Analysis::warn(const Reason& reason) { add("warning", reason); }
void Analysis::unknown(const Reason& reason) { add("unknown", reason); }

void Analysis::presume_blocked(const Reason& reason) {
  facts.trial.route == "direct" ? warn(reason) : block(reason);
}

void Analysis::pass(const std::string& code, const std::string& message) {
  passed.push_back({code, printable(message)});
}

const node::Mount* Analysis::mount() const {
  return facts.storage && facts.storage->mount ? &*facts.storage->mount : nullptr;
}

std::span<const StorageLayer> Analysis::layers() const {
  if (!facts.storage || facts.storage->layers.empty()) return {};
  const auto& all = facts.storage->layers;
  return {all.begin() + 1,
          std::ranges::find(all.begin() + 1, all.end(), "mount", &StorageLayer::kind)};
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

}  // namespace headrace::tools::doctor
