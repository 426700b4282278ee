// The names of what a save leaves in a folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

inline constexpr std::string_view usual_model_name = "model.safetensors";
inline constexpr std::string_view usual_index_name = "model.safetensors.index.json";
/// The files of ranks wait in this folder until they are committed.
inline constexpr std::string_view ranks_folder_name = ".headrace-ranks";

/// A packed shard has this after its own name. Indexes and manifests leave it out.
inline constexpr std::string_view packed_extension = ".hrpack";
inline std::string packed_name(std::string name) { return name.append(packed_extension); }
/// Without that extension, if it has it.
std::string_view plain_name(std::string_view name);
/// The safetensors file that a packed one stands for: both "m.hrpack" and "m.safetensors.hrpack"
/// give "m.safetensors". Any other name is its own.
std::string original_name(std::string_view name);

/// Both go by the ending, in either case.
bool is_safetensors_name(std::string_view name);
bool is_index_name(std::string_view name);

/// Shards that count only while an index or a manifest names them, such as
/// "model-3fa09c41d7e2-00001-of-00003.safetensors". Each save has a generation of its own.
struct ShardNames {
  std::string_view stem;

  std::string name(std::string_view generation, std::size_t number, std::size_t count) const;
  /// Unset if it is no such name, packed or not.
  std::optional<std::string_view> generation_of(std::string_view text) const;
};
inline constexpr ShardNames model_shards{"model"};
inline constexpr ShardNames state_shards{"state"};

/// Twelve random hexadecimal digits.
std::string unique_token();

/// As PyTorch's Hugging Face reader knows them.
std::string rank_shard_name(std::size_t number);
bool is_rank_shard_name(std::string_view name);

std::string step_name(std::uint64_t step);
std::optional<std::uint64_t> step_of(std::string_view name);

}  // namespace headrace
