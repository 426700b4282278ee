// Expands a dataset's paths, folders and globs into a list of shard files.
#pragma once

#include <vector>

#include "headrace/load.hpp"
#include "storage/backend.hpp"
#include "storage/location.hpp"

namespace headrace::dataset {

struct ShardList {
  std::vector<storage::Location> files;
  std::vector<std::size_t> source_ends;  ///< Where the files of each of the source's paths end.
};

/// The shard files of `source`. Each folder and glob is expanded in name order. Throws if one
/// matches nothing, mixes splits or lacks a numbered shard. With `takes_raw`, a folder's files may
/// be raw.
ShardList list_shards(const Source& source, bool takes_raw, storage::Backend& storage);

}  // namespace headrace::dataset
