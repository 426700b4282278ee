// What `headrace convert` does.
#pragma once

#include <optional>
#include <string>

#include "headrace/load.hpp"
#include "tools/copy/copy.hpp"

namespace headrace::tools {

struct ConvertOptions {
  /// Only `names`, `dtype` and `progress` apply.
  LoadOptions load;
  /// It is removed from the names that start with it.
  std::string prefix;
  /// As in SaveOptions.
  std::optional<std::uint64_t> max_shard_size;
  /// New names for tensors, by their stored names. A tensor is written once for each new name.
  std::multimap<std::string, std::string> new_names;
  /// If set, it is written in place of the source's metadata.
  std::optional<Metadata> metadata;
};

/// Writes the tensors and the metadata of any source as safetensors with checksums, and commits
/// them as a save does. It holds a few batches of 32 MiB in memory, whatever the tensors' sizes.
copy::CopyResult convert(const Source& source, const storage::Location& destination,
                         const ConvertOptions& options);

}  // namespace headrace::tools
