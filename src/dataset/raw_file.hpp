// Finds the dtype and header size of a shard that is read as raw records.
#pragma once

#include "format/token_headers.hpp"
#include "headrace/dataset.hpp"
#include "storage/backend.hpp"

namespace headrace::dataset {

/// Finds the layout from the file, from the files beside it, or else from `options.cut`, which
/// must be set. Throws if the file holds something else, or contradicts the options.
format::RawLayout find_raw_layout(const format::FileProbe& file, const storage::Location& location,
                                  const DatasetOptions& options, storage::Backend& storage);

}  // namespace headrace::dataset
