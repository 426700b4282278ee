#include "format/names.hpp"

#include <fmt/core.h>

#include <charconv>
#include <random>

#include "util/text.hpp"

namespace headrace::format {
namespace {

constexpr std::size_t token_size = 12;
constexpr std::string_view step_file_prefix = "state-";
constexpr std::string_view uncommitted_extension = ".uncommitted";
constexpr std::string_view damaged_extension = ".damaged";

// The number that follows the last `mark`, or 0.
std::uint64_t number_after(std::string_view mark, std::string_view text) {
  std::uint64_t number = 0;
  if (const std::size_t at = text.rfind(mark); at != std::string_view::npos) {
    std::from_chars(text.begin() + at + mark.size(), text.end(), number);
  }
  return number;
}

}  // namespace

std::string_view plain_name(std::string_view name) {
  if (name.ends_with(packed_extension)) name.remove_suffix(packed_extension.size());
  return name;
}

std::string original_name(std::string_view name) {
  std::string plain(plain_name(name));
  if (plain != name && !is_safetensors_name(plain)) plain += safetensors_extension;
  return plain;
}

bool is_safetensors_name(std::string_view name) {
  return lower_case(name).ends_with(safetensors_extension);
}

bool is_index_name(std::string_view name) {
  return lower_case(name).ends_with(".safetensors.index.json");
}

std::string ShardNames::name(std::string_view generation, std::size_t number,
                             std::size_t count) const {
  return fmt::format("{}-{}-{:05}-of-{:05}.safetensors", stem, generation, number, count);
}

std::optional<std::string_view> ShardNames::generation_of(std::string_view text) const {
  text = plain_name(text);
  if (text.size() <= stem.size() + token_size) return std::nullopt;
  const std::string_view generation = text.substr(stem.size() + 1, token_size);
  const std::uint64_t number = number_after("-", text.substr(0, text.rfind("-of-")));
  const bool matches = generation.find_first_not_of("0123456789abcdef") == std::string_view::npos &&
                       text == name(generation, number, number_after("-of-", text));
  return matches ? std::optional(generation) : std::nullopt;
}

std::optional<NumberedName> NumberedName::parse(std::string_view name) {
  constexpr std::size_t digits = 5;
  const std::size_t of = name.rfind("-of-");
  if (of == std::string_view::npos || of <= digits || name[of - digits - 1] != '-')
    return std::nullopt;
  return NumberedName{std::string(name.substr(0, of - digits)), std::string(name.substr(of)),
                      number_after("-of-", name.substr(of))};
}

std::string NumberedName::name(std::uint64_t number) const {
  return fmt::format("{}{:05}{}", stem, number, tail);
}

std::string unique_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random()).substr(0, token_size);
}

std::string rank_shard_name(std::size_t number) {
  return fmt::format("shard-{:05}-model-00001-of-00001.safetensors", number);
}

bool is_rank_shard_name(std::string_view name) {
  return name == rank_shard_name(number_after("shard-", name));
}

std::string step_name(std::uint64_t step) { return fmt::format("step-{:09}", step); }

std::optional<std::uint64_t> step_of(std::string_view name) {
  const std::uint64_t step = number_after("step-", name);
  return name == step_name(step) ? std::optional(step) : std::nullopt;
}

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
  if (!name.starts_with(step_file_prefix)) return std::nullopt;
  const std::uint64_t order = commit_order_of(name.substr(step_file_prefix.size()));
  const std::string stem = fmt::format("{}{}", step_file_prefix, order);
  const auto token = ShardNames{stem}.generation_of(name);
  return token ? std::optional(fmt::format("{}-{}", order, *token)) : std::nullopt;
}

std::string uncommitted_marker_name(std::string_view generation) {
  return fmt::format("{}{}{}", step_file_prefix, generation, uncommitted_extension);
}

std::string damaged_marker_name(std::string_view generation) {
  return fmt::format("{}{}{}", step_file_prefix, generation, damaged_extension);
}

std::optional<std::string> marked_generation(std::string_view name) {
  if (!name.starts_with(step_file_prefix) ||
      !(name.ends_with(uncommitted_extension) || name.ends_with(damaged_extension))) {
    return std::nullopt;
  }
  const auto generation =
      name.substr(step_file_prefix.size(), name.rfind('.') - step_file_prefix.size());
  return step_shard_of(state_shards.name(generation, 1, 1));
}

bool is_uncommitted_marker(std::string_view name) {
  return name.ends_with(uncommitted_extension) && marked_generation(name);
}

}  // namespace headrace::format
