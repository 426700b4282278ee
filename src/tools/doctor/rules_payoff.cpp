// Whether DMA would pay. Through host memory the rate is min(storage, link, host path, consumer).
// DMA removes the host path from that minimum, so it pays only if the host path is the slowest.
#include <fmt/core.h>

#include <algorithm>

#include "tools/doctor/rules.hpp"

namespace headrace::tools::doctor {
namespace {

using Rate = std::optional<double>;

// The fraction of a PCIe link's raw rate that carries data, as measured with copies to a GPU.
constexpr double efficiency = 0.87;
constexpr double worthwhile_gain = 1.2;

Rate usable(Rate raw) { return raw ? Rate(*raw * efficiency) : raw; }

Rate min_rate(std::initializer_list<Rate> rates) {
  Rate found;
  for (const Rate& rate : rates) {
    if (rate && (!found || rate < found)) found = rate;
  }
  return found;
}

Rate sum_of_links(const Analysis& analysis, const PciNodes& sources) {
  Rate sum;
  for (const PciNode* source : sources) {
    const Rate rate = analysis.tree.link_rate(*source);
    if (!rate) return std::nullopt;
    sum = sum.value_or(0) + *rate;
  }
  return usable(sum);
}

PciNodes on_a_switch_with(const Analysis& analysis, PciNodes nodes, const PciNodes& others) {
  std::erase_if(nodes, [&](const PciNode* node) {
    return std::ranges::none_of(others, [&](const PciNode* other) {
      return analysis.tree.relation(*node, *other) == Relation::same_switch;
    });
  });
  return nodes;
}

// The limit that shared uplinks put on `sources`. Unset unless it is clearly below `own_links`.
Rate shared_limit(const Analysis& analysis, const PciNodes& sources, Rate own_links) {
  if (!own_links) return std::nullopt;
  const Rate shared = usable(analysis.tree.capacity(analysis.facts.nodes[0], sources));
  return shared < *own_links / worthwhile_gain ? shared : std::nullopt;
}

// Fills in the rates as totals over all sources, and over the GPUs that would read at once.
void fill_rates(Payoff& payoff, const Analysis& analysis) {
  const PciNodes& sources = analysis.sources;
  const TrialFacts& trial = analysis.facts.trial;
  const bool is_real = analysis.tree.is_real();
  const Rate drive_links = sum_of_links(analysis, sources);
  const Rate drive_uplinks = is_real ? shared_limit(analysis, sources, drive_links) : std::nullopt;
  // The trial read into host memory, so it may have measured an uplink instead of the drives.
  payoff.is_storage_measured =
      trial.storage_rate && (!drive_uplinks || *trial.storage_rate < 0.8 * *drive_uplinks);
  payoff.storage = payoff.is_storage_measured ? trial.storage_rate : drive_links;

  const PciNodes near_sources = on_a_switch_with(analysis, sources, analysis.gpus);
  const PciNodes users =
      near_sources.empty() ? analysis.gpus : on_a_switch_with(analysis, analysis.gpus, sources);
  if (trial.copy_rate) {
    payoff.host_path =
        *trial.copy_rate * static_cast<double>(std::max<std::size_t>(users.size(), 1));
  }
  payoff.link = sum_of_links(analysis, users);
  if (!payoff.link || !is_real) return;

  const Rate uplinks =
      min_rate({usable(analysis.tree.capacity(analysis.facts.nodes[0], users)), drive_uplinks});
  payoff.host_path = min_rate({payoff.host_path, uplinks});
  // Only DMA from a GPU's own switch avoids the uplinks.
  const Rate avoids = near_sources.empty() ? 0 : sum_of_links(analysis, near_sources);
  if (uplinks && avoids) payoff.link = min_rate({payoff.link, *uplinks + *avoids});
}

void conclude(Payoff& payoff) {
  const Rate direct = min_rate({payoff.storage, payoff.link, payoff.consumer});
  const bool is_bound = direct == payoff.storage && !payoff.is_storage_measured;
  if (direct && payoff.host_path && *direct <= worthwhile_gain * *payoff.host_path) {
    const char* limit = direct == payoff.storage ? "Storage gives" : "The links to the GPUs carry";
    if (direct == payoff.consumer) limit = "The consumer takes";
    payoff.pays = false;
    payoff.explanation = fmt::format(
        "{} {}{}, and the path through host memory already carries {}.", limit,
        is_bound ? "at most " : "", format_link_rate(*direct), format_link_rate(*payoff.host_path));
  } else if (!payoff.host_path) {
    payoff.explanation = "The rate of the path through host memory is not known.";
  } else if (payoff.is_storage_measured) {
    payoff.pays = true;
    payoff.explanation =
        fmt::format("It could carry {}, where the path through host memory carries {}.",
                    format_link_rate(*direct), format_link_rate(*payoff.host_path));
  } else {
    payoff.explanation = fmt::format(
        "Only if storage gives well over {}, which the path through host memory carries. 'headrace "
        "bench' measures it.",
        format_link_rate(*payoff.host_path));
  }
}

}  // namespace

Payoff evaluate_payoff(const Analysis& analysis, std::optional<double> consumer) {
  Payoff payoff{.consumer = consumer};
  fill_rates(payoff, analysis);

  const node::Mount* mount = analysis.mount();
  const bool has_tree = analysis.facts.nodes.size() > 1;
  if (analysis.gpus.empty() &&
      (analysis.facts.is_topology_only ? has_tree : analysis.facts.trial.gpus == 0)) {
    payoff.pays = false;
    payoff.explanation = "There is no GPU.";
  } else if (mount != nullptr && (mount->type == "tmpfs" || mount->type == "ramfs")) {
    payoff.pays = false;
    payoff.explanation = "The files are in host memory already.";
  } else {
    conclude(payoff);
  }
  return payoff;
}

}  // namespace headrace::tools::doctor
