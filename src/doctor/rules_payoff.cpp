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

// What one GPU gets from the host while all of them load.
Rate share_of_uplinks(const Case& at, const Node& gpu) {
  Rate share;
  for (const Node* hop : at.tree.way_up(gpu)) {
    const auto users = std::ranges::count_if(
        at.gpus, [&](const Node* other) { return &at.tree.common_ancestor(*other, *hop) == hop; });
    if (const Rate rate = at.tree.link_rate(*hop)) {
      share = least({share, *rate / static_cast<double>(std::max<std::ptrdiff_t>(users, 1))});
    }
  }
  return usable(share);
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

// Unset unless that is clearly less than their own links carry.
Rate shared_limit(const Case& at, const Nodes& sources, Rate own_links) {
  if (!own_links) return std::nullopt;
  const Rate shared = usable(at.tree.capacity(at.facts.nodes[0], sources));
  return shared < *own_links / worthwhile_gain ? shared : std::nullopt;
}

void fill_rates(Payoff& payoff, const Case& at, const Node* gpu, const Nodes& sources) {
  const Trial& trial = at.facts.trial;
  const Rate drive_links = sum_of_links(at, sources);
  const Rate drive_uplinks = shared_limit(at, sources, drive_links);
  // It was measured into host memory, so it may be an uplink's rate and not the drives'.
  payoff.is_storage_measured =
      trial.storage_rate && (!drive_uplinks || *trial.storage_rate < 0.8 * *drive_uplinks);
  payoff.storage = payoff.is_storage_measured ? trial.storage_rate : drive_links;
  payoff.host_path = trial.copy_rate;
  if (gpu == nullptr || !at.tree.link_rate(*gpu)) return;

  const Rate uplinks = least({share_of_uplinks(at, *gpu), drive_uplinks});
  payoff.host_path = least({trial.copy_rate, uplinks});
  const auto is_near = [&](const Node* source) {
    return at.tree.relation(*gpu, *source) == Relation::same_switch;
  };
  // DMA from beyond the switch crosses the same uplinks.
  payoff.link = std::ranges::any_of(sources, is_near) ? usable(at.tree.link_rate(*gpu)) : uplinks;
}

void conclude(Payoff& payoff) {
  const Rate direct = least({payoff.storage, payoff.link, payoff.consumer});
  const bool is_bound = direct == payoff.storage && !payoff.is_storage_measured;
  if (direct && payoff.host_path && *direct <= worthwhile_gain * *payoff.host_path) {
    const char* limit = direct == payoff.storage ? "Storage gives" : "The link to the GPU carries";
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
  const Node* gpu = at.tree.find(at.facts.trial.gpu);
  if (gpu == nullptr && !at.gpus.empty()) gpu = at.gpus.front();
  Nodes sources = at.sources;
  if (const auto pairs = at.tree.recommended(); at.facts.is_topology_only && !pairs.empty()) {
    // The drives that are as near to that GPU as its best.
    std::erase_if(sources, [&](const Node* drive) {
      return name_of(at.tree.relation(*gpu, *drive)) != pairs.front().relation;
    });
  }
  fill_rates(payoff, at, gpu, sources);

  const Mount* mount = at.mount();
  const bool has_tree = at.facts.nodes.size() > 1;
  if (gpu == nullptr && (at.facts.is_topology_only ? has_tree : at.facts.trial.gpus == 0)) {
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
