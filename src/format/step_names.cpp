#include "step_names.hpp"

#include <fmt/core.h>

#include "names.hpp"
#include "text.hpp"

namespace headrace {
namespace {

constexpr std::string_view prefix = "state-";
constexpr std::string_view uncommitted_extension = ".uncommitted";
constexpr std::string_view damaged_extension = ".damaged";

}  // namespace

std::string new_generation(std::uint64_t commit_order) {
  return fmt::format("{}-{}", commit_order, unique_token());
}

std::uint64_t commit_order_of(std::string_view generation) {
  const std::size_t dash = generation.find('-');
  if (dash == std::string_view::npos) return 0;
  return parse_number<std::uint64_t>(generation.substr(0, dash)).value_or(0);
}

std::optional<std::string> step_shard_of(std::string_view name) {
  if (const auto token = state_shards.generation_of(name)) return std::string(*token);
  if (!name.starts_with(prefix)) return std::nullopt;
  const std::uint64_t order = commit_order_of(name.substr(prefix.size()));
  const std::string stem = fmt::format("{}{}", prefix, order);
  const auto token = ShardNames{stem}.generation_of(name);
  return token ? std::optional(fmt::format("{}-{}", order, *token)) : std::nullopt;
}

std::string uncommitted_marker_name(std::string_view generation) {
  return fmt::format("{}{}{}", prefix, generation, uncommitted_extension);
}

std::string damaged_marker_name(std::string_view generation) {
  return fmt::format("{}{}{}", prefix, generation, damaged_extension);
}

std::optional<std::string> marked_generation(std::string_view name) {
  if (!name.starts_with(prefix) ||
      !(name.ends_with(uncommitted_extension) || name.ends_with(damaged_extension))) {
    return std::nullopt;
  }
  const auto generation = name.substr(prefix.size(), name.rfind('.') - prefix.size());
  return step_shard_of(state_shards.name(generation, 1, 1));
}

bool is_uncommitted_marker(std::string_view name) {
  return name.ends_with(uncommitted_extension) && marked_generation(name);
}

}  // namespace headrace
