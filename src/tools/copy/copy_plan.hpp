// Which files `cp`, `pack` and `unpack` write, and from what.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/writer.hpp"

namespace headrace::tools::copy {

enum class FileForm : std::uint8_t { plain, packed };

struct FileCopy {
  /// For a shard that an index lists, the listed name, even if it is packed.
  storage::Location from;
  storage::Location to;
  bool is_shard = false;  ///< Whether `pack` and `unpack` convert it.
};

struct CopyPlan {
  std::vector<FileCopy> copies;
  /// The destination folder. Unset where the source is one file.
  std::optional<storage::Location> root;
  /// Whether the copies come from a listing of the source folder, and not from an index.
  bool is_listed = false;
  /// The source of a one-file plan, if planning has opened it. Reopening a URL costs a request.
  std::unique_ptr<storage::Store> opened;
};

/// Whether one file goes into `destination`, which may not exist yet, instead of taking its name.
bool takes_file_inside(const storage::Location& destination, storage::Backend& storage);

/// Plans `cp`. Writes nothing, and throws if one file's copy would undo another's, or if older
/// weights would hide those that it brings.
CopyPlan plan_copy(const storage::Location& source, const storage::Location& destination,
                   storage::Backend& storage);

/// Plans `pack` or `unpack` likewise. Also throws where a loader would not take what the copies
/// write. Packed files that are left out go into the context's report.
CopyPlan plan_repack(const storage::Location& source, const storage::Location& destination,
                     FileForm form, const checkpoint::WriteContext& context);

}  // namespace headrace::tools::copy
