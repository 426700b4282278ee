// The names of the files in a step's folder.
//
// A generation is the set of shards that one save wrote. Its name is "ORDER-TOKEN", where ORDER is
// the commit order: a number that grows with each save to the run. In version 1 of a run's layout,
// and for the files of ranks in a bucket, the name is the token alone.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

/// A new generation's name, to pass to `state_shards.name`.
std::string new_generation(std::uint64_t commit_order);
/// 0 if the generation's name records no commit order.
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

}  // namespace headrace
