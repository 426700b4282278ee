// The names of the files that a save leaves in a folder.
//
// A generation is the set of shards that one save wrote. In a model's folder its name is a random
// token. In a step's folder it is "ORDER-TOKEN", where ORDER is the commit order: a number that
// grows with each save to the run. In version 1 of a run's layout, and for the files of ranks in a
// bucket, it is the token alone there too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace::format {

inline constexpr std::string_view safetensors_extension = ".safetensors";
inline constexpr std::string_view usual_model_name = "model.safetensors";
inline constexpr std::string_view usual_index_name = "model.safetensors.index.json";
/// The listing of a checkpoint that PyTorch's FileSystemWriter wrote.
inline constexpr std::string_view dcp_metadata_name = ".metadata";
/// The folder in which the files of ranks wait until they are committed.
inline constexpr std::string_view ranks_folder_name = ".headrace-ranks";

/// A packed shard has this after its own name. Shard indexes and manifests leave it out.
inline constexpr std::string_view packed_extension = ".hrpack";
inline std::string packed_name(std::string name) { return name.append(packed_extension); }
/// The name without `packed_extension`.
std::string_view plain_name(std::string_view name);
/// The name of the safetensors file that a packed file stands for: both "m.hrpack" and
/// "m.safetensors.hrpack" give "m.safetensors". Any other name is returned as it is.
std::string original_name(std::string_view name);

/// Both go by the end of the name, in either case.
bool is_safetensors_name(std::string_view name);
bool is_index_name(std::string_view name);

/// The names of shards that count only while a shard index or a manifest lists them, such as
/// "model-3fa09c41d7e2-00001-of-00003.safetensors".
struct ShardNames {
  std::string_view stem;

  std::string name(std::string_view generation, std::size_t number, std::size_t count) const;
  /// The generation in a name of this kind, packed or not. Unset for any other name.
  std::optional<std::string_view> generation_of(std::string_view text) const;
};
inline constexpr ShardNames model_shards{"model"};
inline constexpr ShardNames state_shards{"state"};

/// A name such as "model-00002-of-00003.gguf", around its first number.
struct NumberedName {
  std::string stem;  ///< Such as "model-".
  std::string tail;  ///< Such as "-of-00003.gguf".
  std::uint64_t count = 0;

  /// Unset for a name of any other form.
  static std::optional<NumberedName> parse(std::string_view name);
  std::string name(std::uint64_t number) const;
};

/// Twelve random hexadecimal digits.
std::string unique_token();

/// The name of one rank's shard, as PyTorch's Hugging Face reader expects it.
std::string rank_shard_name(std::size_t number);
bool is_rank_shard_name(std::string_view name);

/// The name of a step's folder, and the reverse.
std::string step_name(std::uint64_t step);
std::optional<std::uint64_t> step_of(std::string_view name);

/// The name of a step's new generation, to pass to `state_shards.name`.
std::string new_generation(std::uint64_t commit_order);
/// The commit order in a generation's name, or 0 if the name has none.
std::uint64_t commit_order_of(std::string_view generation);
/// The generation of a step's shard, packed or not. Unset for any other file name.
std::optional<std::string> step_shard_of(std::string_view name);

/// The empty file that says that a generation is being written or removed.
std::string uncommitted_marker_name(std::string_view generation);
/// The empty file that says that a generation failed verification.
std::string damaged_marker_name(std::string_view generation);
/// The generation of either kind of marker. Unset for any other file name.
std::optional<std::string> marked_generation(std::string_view name);
bool is_uncommitted_marker(std::string_view name);

}  // namespace headrace::format
