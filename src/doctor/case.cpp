#include <fmt/core.h>

#include <algorithm>

#include "headrace/error.hpp"
#include "rules.hpp"

namespace headrace::checkup {
namespace {

Nodes sources_of(const Facts& facts, const Tree& tree) {
  if (facts.is_topology_only) return tree.of_kind("drive");
  Nodes sources;
  if (!facts.storage) return sources;
  for (const Layer& layer : facts.storage->layers) {
    const Node* node = tree.find(layer.address);
    if (node != nullptr && std::ranges::count(sources, node) == 0) sources.push_back(node);
  }
  return sources;
}

}  // namespace

Case::Case(const Facts& its_facts)
    : facts(its_facts), tree(facts.nodes), sources(sources_of(facts, tree)) {}

void Case::add(const char* severity, const Reason& reason) {
  const Finding finding{printable(reason.code), severity, printable(reason.message),
                        printable(reason.fix)};
  if (std::ranges::count(findings, finding.message, &Finding::message) == 0) {
    findings.push_back(finding);
  }
}

void Case::block(const Reason& reason) { add("blocker", reason); }
void Case::warn(const Reason& reason) { add("warning", reason); }
void Case::unknown(const Reason& reason) { add("unknown", reason); }

void Case::presume_blocked(const Reason& reason) {
  facts.trial.route == "direct" ? warn(reason) : block(reason);
}

void Case::pass(const std::string& code, const std::string& message) {
  passed.push_back({code, printable(message)});
}

const Mount* Case::mount() const {
  return facts.storage && facts.storage->mount ? &*facts.storage->mount : nullptr;
}

std::span<const Layer> Case::layers() const {
  if (!facts.storage || facts.storage->layers.empty()) return {};
  const auto& all = facts.storage->layers;
  return {all.begin() + 1, std::ranges::find(all.begin() + 1, all.end(), "mount", &Layer::kind)};
}

std::string labels_of(const Nodes& nodes) {
  constexpr std::size_t most = 3;
  std::string text;
  for (std::size_t i = 0; i < std::min(most, nodes.size()); ++i) {
    const char* separator = i + 1 == nodes.size() ? " and " : ", ";
    text += (i == 0 ? "" : separator) + label_of(*nodes[i]);
  }
  return nodes.size() > most ? fmt::format("{} and {} more", text, nodes.size() - most) : text;
}

}  // namespace headrace::checkup
