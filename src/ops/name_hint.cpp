#include "name_hint.hpp"

#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "fail.hpp"

namespace headrace {
namespace {

// The name, and what is left of it after each of its first few separators. The longest is first.
std::vector<std::string_view> suffixes_of(std::string_view name) {
  constexpr std::size_t most = 8;
  std::vector<std::string_view> suffixes{name};
  while (suffixes.size() < most) {
    const std::size_t separator = name.find_first_of("./");
    if (separator == std::string_view::npos || separator + 1 == name.size()) break;
    name.remove_prefix(separator + 1);
    suffixes.push_back(name);
  }
  return suffixes;
}

std::string_view prefix_before(std::string_view suffix, std::string_view name) {
  return name.substr(0, name.size() - suffix.size());
}

}  // namespace

std::string prefix_hint(std::span<const std::string> stored, std::span<const std::string> targets) {
  std::unordered_map<std::string_view, std::string_view> target_prefixes;  // by suffix
  for (const std::string& name : targets) {
    for (const std::string_view suffix : suffixes_of(name))
      target_prefixes.emplace(suffix, prefix_before(suffix, name));
  }
  // Each stored name votes for the prefixes that leave it the longest suffix of a target's name.
  std::map<std::pair<std::string_view, std::string_view>, std::size_t> votes;
  for (const std::string& name : stored) {
    for (const std::string_view suffix : suffixes_of(name)) {
      const auto found = target_prefixes.find(suffix);
      if (found == target_prefixes.end()) continue;
      ++votes[{prefix_before(suffix, name), found->second}];
      break;
    }
  }
  if (votes.empty()) return {};
  const auto [in_source, in_targets] =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  if (in_source == in_targets) return {};
  if (in_targets.empty())
    return fmt::format("the source's names have the extra prefix {}", quote(in_source));
  if (in_source.empty())
    return fmt::format("the targets' names have the extra prefix {}", quote(in_targets));
  return fmt::format("the source's names have the prefix {} where the targets' have {}",
                     quote(in_source), quote(in_targets));
}

}  // namespace headrace
