// Expands a dataset's paths, folders and globs into a list of shard files.
#pragma once

#include <vector>

#include "headrace/load.hpp"
#include "storage/backend.hpp"
#include "storage/location.hpp"

namespace headrace::dataset {

/// The shard files of `source`. Each folder and glob is expanded in name order. Throws if one
/// matches nothing, mixes splits or lacks a numbered shard. With `takes_raw`, a folder's files may
/// be raw.
std::vector<storage::Location> list_shards(const Source& source, bool takes_raw,
                                           storage::Backend& storage);

}  // namespace headrace::dataset
