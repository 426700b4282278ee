// Checking a shard that is to be read as raw records.
#pragma once

#include <filesystem>

#include "headrace/dataset.hpp"
#include "runtime.hpp"
#include "token_headers.hpp"

namespace headrace {

/// The store and `start`, which is its first bytes, must outlive the result.
FileProbe probe_of(Store& store, std::string_view start);

/// Finds the layout from the file, from the files beside it, or else from `options.cut`, which
/// must be set. Throws if the file holds something else, or contradicts the options.
RawLayout find_raw_layout(const FileProbe& file, const std::filesystem::path& location,
                          const DatasetOptions& options, const Runtime& runtime);

}  // namespace headrace
