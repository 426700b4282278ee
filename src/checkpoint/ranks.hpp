// A checkpoint that many ranks write: each saves its own files, and then one rank makes the
// manifest from the files' headers and commits them all. headrace.dcp is built on this, and the
// steps of a group share the manifest's part. The folders may be relative.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "format/manifest.hpp"
#include "headrace/save.hpp"
#include "storage/backend.hpp"

namespace headrace::checkpoint {

/// A file that a manifest is to name.
struct WrittenFile {
  std::string name;            ///< In the manifest.
  storage::Location location;  ///< Where it is until the commit.
  std::string digest;
  std::vector<TensorInfo> tiles;  ///< In file order.
  /// Its entry "DCP_SHARDING_INFO" places the tiles that are not whole tensors.
  Metadata metadata;
};

/// Reads the rest of each file's description from the header at its `location`.
void read_headers(std::span<WrittenFile> files, storage::Backend& storage);
/// Lists the `expected` tensors first, and then any others that the files hold.
format::Manifest manifest_of(std::span<const WrittenFile> files, const Metadata& metadata,
                             const std::vector<TensorInfo>& expected = {});

/// The folder of one checkpoint.
struct RankFolder {
  storage::Location folder;
  bool overwrites = false;  ///< A checkpoint that is there is replaced, and not an error.
};

/// Throws if the folder holds a model, or a checkpoint that must stay.
void check_vacant(const RankFolder& folder, const std::optional<Engine>& engine);

/// A new location, at which a rank saves one file of the checkpoint in `folder`.
storage::Location new_rank_file(const storage::Location& folder, const SaveOptions& options);

/// Makes the files with those names the folder's checkpoint. Throws unless they cover `tensors`
/// and the folder is vacant. The options' `codec` must be that of the files.
void commit_ranks(const RankFolder& folder, const std::vector<std::string>& files,
                  const std::vector<TensorInfo>& tensors, const SaveOptions& options);

/// The manifest that a location names: the file itself, or the one in that folder. Unset if the
/// location is any other source.
std::optional<storage::Location> find_manifest(const storage::Location& location,
                                               const std::optional<Engine>& engine);

}  // namespace headrace::checkpoint
