// Through host memory the rate is min(storage, link, host path, consumer). DMA takes the host path
// out of that, and so pays only where the host path is the least.
#include <fmt/core.h>

#include <algorithm>

#include "rules.hpp"

namespace headrace::checkup {
namespace {

using Rate = std::optional<double>;

// The share of a link's bits that is data, as copies to a GPU show.
constexpr double efficiency = 0.87;
constexpr double worthwhile_gain = 1.2;

Rate usable(Rate raw) { return raw ? Rate(*raw * efficiency) : raw; }

Rate least(std::initializer_list<Rate> rates) {
  Rate found;
  for (const Rate& rate : rates) {
    if (rate && (!found || rate < found)) found = rate;
  }
  return found;
}

Rate sum_of_links(const Case& at, const Nodes& sources) {
  Rate sum;
  for (const Node* source : sources) {
    const Rate rate = at.tree.link_rate(*source);
    if (!rate) return std::nullopt;
    sum = sum.value_or(0) + *rate;
  }
  return usable(sum);
}

Nodes on_a_switch_with(const Case& at, Nodes nodes, const Nodes& others) {
  std::erase_if(nodes, [&](const Node* node) {
    return std::ranges::none_of(others, [&](const Node* other) {
      return at.tree.relation(*node, *other) == Relation::same_switch;
    });
  });
  return nodes;
}

// Unset unless that is clearly less than their own links carry.
Rate shared_limit(const Case& at, const Nodes& sources, Rate own_links) {
  if (!own_links) return std::nullopt;
  const Rate shared = usable(at.tree.capacity(at.facts.nodes[0], sources));
  return shared < *own_links / worthwhile_gain ? shared : std::nullopt;
}

// The rates are totals: of all the sources, and of the GPUs that would use them at once.
void fill_rates(Payoff& payoff, const Case& at, const Nodes& sources) {
  const Trial& trial = at.facts.trial;
  const bool is_real = at.tree.is_real();
  const Rate drive_links = sum_of_links(at, sources);
  const Rate drive_uplinks = is_real ? shared_limit(at, sources, drive_links) : std::nullopt;
  // It was measured into host memory, so it may be an uplink's rate and not the drives'.
  payoff.is_storage_measured =
      trial.storage_rate && (!drive_uplinks || *trial.storage_rate < 0.8 * *drive_uplinks);
  payoff.storage = payoff.is_storage_measured ? trial.storage_rate : drive_links;

  const Nodes near_sources = on_a_switch_with(at, sources, at.gpus);
  const Nodes users = near_sources.empty() ? at.gpus : on_a_switch_with(at, at.gpus, sources);
  if (trial.copy_rate) {
    payoff.host_path =
        *trial.copy_rate * static_cast<double>(std::max<std::size_t>(users.size(), 1));
  }
  payoff.link = sum_of_links(at, users);
  if (!payoff.link || !is_real) return;

  const Rate uplinks = least({usable(at.tree.capacity(at.facts.nodes[0], users)), drive_uplinks});
  payoff.host_path = least({payoff.host_path, uplinks});
  // Only DMA from a GPU's own switch avoids the uplinks.
  const Rate avoids = near_sources.empty() ? 0 : sum_of_links(at, near_sources);
  if (uplinks && avoids) payoff.link = least({payoff.link, *uplinks + *avoids});
}

void conclude(Payoff& payoff) {
  const Rate direct = least({payoff.storage, payoff.link, payoff.consumer});
  const bool is_bound = direct == payoff.storage && !payoff.is_storage_measured;
  if (direct && payoff.host_path && *direct <= worthwhile_gain * *payoff.host_path) {
    const char* limit = direct == payoff.storage ? "Storage gives" : "The links to the GPUs carry";
    if (direct == payoff.consumer) limit = "The consumer takes";
    payoff.pays = false;
    payoff.explanation = fmt::format(
        "{} {}{}, and the path through host memory already carries {}.", limit,
        is_bound ? "at most " : "", format_rate(*direct), format_rate(*payoff.host_path));
  } else if (!payoff.host_path) {
    payoff.explanation = "The rate of the path through host memory is not known.";
  } else if (payoff.is_storage_measured) {
    payoff.pays = true;
    payoff.explanation =
        fmt::format("It could carry {}, where the path through host memory carries {}.",
                    format_rate(*direct), format_rate(*payoff.host_path));
  } else {
    payoff.explanation = fmt::format(
        "Only if storage gives well over {}, which the path through host memory carries. 'headrace "
        "bench' measures it.",
        format_rate(*payoff.host_path));
  }
}

}  // namespace

Payoff judge_payoff(const Case& at, std::optional<double> consumer) {
  Payoff payoff{.consumer = consumer};
  fill_rates(payoff, at, at.sources);

  const Mount* mount = at.mount();
  const bool has_tree = at.facts.nodes.size() > 1;
  if (at.gpus.empty() && (at.facts.is_topology_only ? has_tree : at.facts.trial.gpus == 0)) {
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

}  // namespace headrace::checkup
