// Runs the rules on an Analysis, and turns their findings into a Verdict with its summary and JSON.
#include <fmt/core.h>

#include <algorithm>

#include "headrace/error.hpp"
#include "tools/doctor/rules.hpp"
#include "util/json_output.hpp"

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

int rank_of(const Finding& finding) {
  if (finding.severity == "blocker") return 0;
  return finding.severity == "warning" ? 1 : 2;
}

const char* answer(std::optional<bool> value) {
  if (!value) return "unknown";
  return *value ? "yes" : "no";
}

std::string summary_of(const Verdict& verdict, const Payoff& payoff, const Analysis& analysis) {
  std::string text = fmt::format("Direct path: {}\n", answer(verdict.direct));
  const auto append = [&](const char* title, const Finding& finding) {
    text += fmt::format("{}: {}\n", title, finding.message);
    if (!finding.fix.empty()) text += fmt::format("Fix: {}\n", finding.fix);
  };
  if (verdict.direct == false) {
    append("First blocker", verdict.findings.front());
  } else if (analysis.facts.is_topology_only) {
    text += "Why: A topology shows only the wiring.\n";
  } else if (!verdict.direct) {
    // Quote the finding that explains why the trial was inconclusive.
    const auto is_of_trial = [&](const Finding& finding) {
      const auto& refusal = analysis.facts.trial.refusal;
      return finding.code == "no_trial" || finding.code.ends_with("_hung") ||
             finding.code.starts_with("probe_") || (refusal && finding.code == refusal->code);
    };
    const auto why = std::ranges::find_if(verdict.findings, is_of_trial);
    if (why != verdict.findings.end()) append("Why", *why);
  }
  return text + fmt::format("Would a direct path pay here: {}. {}\n", answer(payoff.pays),
                            payoff.explanation);
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json describe(const std::vector<GpuDrivePair>& pairs) {
  return json_list(pairs, [](const GpuDrivePair& pair) -> Json {
    return {{"gpu", pair.gpu}, {"drive", pair.drive}, {"relation", pair.relation}};
  });
}

Json describe_storage(const Analysis& analysis) {
  const node::Mount* mount = analysis.mount();
  if (mount == nullptr) return {};
  return {
      {"mount", mount->point},
      {"type", mount->type},
      {"source", mount->source},
      {"options", mount->options},
      {"layers", json_list(analysis.facts.storage->layers, [](const StorageLayer& layer) -> Json {
         return {{"depth", layer.depth},         {"kind", layer.kind},
                 {"name", layer.name},           {"detail", layer.detail},
                 {"transport", layer.transport}, {"address", layer.address}};
       })}};
}

std::string json_of(const Verdict& verdict, const Payoff& payoff, const Analysis& analysis) {
  const auto finding = [](const Finding& each) -> Json {
    return {{"code", each.code},
            {"severity", each.severity},
            {"message", each.message},
            {"fix", each.fix}};
  };
  const auto check = [](const Reason& each) -> Json {
    return {{"code", each.code}, {"message", each.message}};
  };
  return ascii_text({{"direct", or_null(verdict.direct)},
                     {"pays", or_null(verdict.pays)},
                     {"summary", verdict.summary},
                     {"findings", json_list(verdict.findings, finding)},
                     {"passed", json_list(analysis.passed, check)},
                     {"rates",
                      {{"storage", or_null(payoff.storage)},
                       {"storage_measured", payoff.is_storage_measured},
                       {"link", or_null(payoff.link)},
                       {"host_path", or_null(payoff.host_path)},
                       {"consumer", or_null(payoff.consumer)}}},
                     {"path", analysis.facts.is_topology_only ? Json() : Json(analysis.facts.path)},
                     {"storage", describe_storage(analysis)},
                     {"pairs", describe(verdict.pairs)},
                     {"recommended", describe(analysis.tree.recommended())}});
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

DoctorResult evaluate_facts(const Facts& facts, std::optional<double> consumer) {
  Analysis analysis(facts);
  // Hardware rules run first so that their blockers are listed first: no setting can fix them.
  if (!facts.is_topology_only) {
    for (const auto rule :
         {evaluate_gpu, evaluate_mount, evaluate_drivers, evaluate_trial, evaluate_process})
      rule(analysis);
  }
  evaluate_tree(analysis);
  evaluate_devices(analysis);
  std::ranges::stable_sort(analysis.findings, {}, rank_of);
  const Payoff payoff = evaluate_payoff(analysis, consumer);

  Verdict verdict;
  verdict.pays = payoff.pays;
  verdict.findings = analysis.findings;
  verdict.pairs = analysis.tree.pairs();
  if (!analysis.findings.empty() && rank_of(analysis.findings.front()) == 0) {
    verdict.direct = false;
  } else if (facts.trial.route == "direct") {
    verdict.direct = true;
  }
  verdict.summary = summary_of(verdict, payoff, analysis);
  detail::VerdictAccess::of(verdict) = json_of(verdict, payoff, analysis);
  return {verdict, format_analysis(analysis)};
}

}  // namespace headrace::tools::doctor
