#pragma once

#include <filesystem>
#include <vector>

#include "headrace/load.hpp"
#include "runtime.hpp"

namespace headrace {

/// The files that a dataset's paths, folders and globs stand for, each of the last two in name
/// order. Throws where one stands for none, mixes splits or lacks a numbered shard. With
/// `takes_raw`, a folder's files may be raw.
std::vector<std::filesystem::path> list_shards(const Source& source, bool takes_raw,
                                               const Runtime& runtime);

}  // namespace headrace
