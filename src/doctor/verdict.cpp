#include <fmt/core.h>

#include <algorithm>

#include "drawing.hpp"
#include "json_output.hpp"
#include "rules.hpp"

namespace headrace::checkup {
namespace {

int rank_of(const Finding& finding) {
  if (finding.severity == "blocker") return 0;
  return finding.severity == "warning" ? 1 : 2;
}

const char* answer(std::optional<bool> value) {
  if (!value) return "unknown";
  return *value ? "yes" : "no";
}

std::string summary_of(const Verdict& verdict, const Payoff& payoff, const Case& at) {
  std::string text = fmt::format("Direct path: {}\n", answer(verdict.direct));
  const auto tell = [&](const char* title, const Finding& finding) {
    text += fmt::format("{}: {}\n", title, finding.message);
    if (!finding.fix.empty()) text += fmt::format("Fix: {}\n", finding.fix);
  };
  if (verdict.direct == false) {
    tell("First blocker", verdict.findings.front());
  } else if (at.facts.is_topology_only) {
    text += "Why: A topology shows only the wiring.\n";
  } else if (!verdict.direct) {
    // The rule for the trial says why it proved nothing.
    const auto is_of_trial = [&](const Finding& finding) {
      const auto& refusal = at.facts.trial.refusal;
      return finding.code == "no_trial" || finding.code.ends_with("_hung") ||
             finding.code.starts_with("probe_") || (refusal && finding.code == refusal->code);
    };
    const auto why = std::ranges::find_if(verdict.findings, is_of_trial);
    if (why != verdict.findings.end()) tell("Why", *why);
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

Json describe_storage(const Case& at) {
  const Mount* mount = at.mount();
  if (mount == nullptr) return {};
  return {{"mount", mount->point},
          {"type", mount->type},
          {"source", mount->source},
          {"options", mount->options},
          {"layers", json_list(at.facts.storage->layers, [](const Layer& layer) -> Json {
             return {{"depth", layer.depth},         {"kind", layer.kind},
                     {"name", layer.name},           {"detail", layer.detail},
                     {"transport", layer.transport}, {"address", layer.address}};
           })}};
}

std::string json_of(const Verdict& verdict, const Payoff& payoff, const Case& at) {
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
                     {"passed", json_list(at.passed, check)},
                     {"rates",
                      {{"storage", or_null(payoff.storage)},
                       {"storage_measured", payoff.is_storage_measured},
                       {"link", or_null(payoff.link)},
                       {"host_path", or_null(payoff.host_path)},
                       {"consumer", or_null(payoff.consumer)}}},
                     {"path", at.facts.is_topology_only ? Json() : Json(at.facts.path)},
                     {"storage", describe_storage(at)},
                     {"pairs", describe(verdict.pairs)},
                     {"recommended", describe(at.tree.recommended())}});
}

}  // namespace

detail::Diagnosis judge(const Facts& facts, std::optional<double> consumer) {
  Case at(facts);
  // The hardware comes first, since no setting makes up for it.
  if (!facts.is_topology_only) {
    for (const auto rule : {judge_gpu, judge_mount, judge_drivers, judge_trial, judge_process})
      rule(at);
  }
  judge_tree(at);
  judge_devices(at);
  std::ranges::stable_sort(at.findings, {}, rank_of);
  const Payoff payoff = judge_payoff(at, consumer);

  Verdict verdict;
  verdict.pays = payoff.pays;
  verdict.findings = at.findings;
  verdict.pairs = at.tree.pairs();
  if (!at.findings.empty() && rank_of(at.findings.front()) == 0) {
    verdict.direct = false;
  } else if (facts.trial.route == "direct") {
    verdict.direct = true;
  }
  verdict.summary = summary_of(verdict, payoff, at);
  detail::VerdictText::of(verdict) = json_of(verdict, payoff, at);
  return {verdict, draw(at)};
}

}  // namespace headrace::checkup
