// Finds where documents begin in a shard of tokens.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "dataset/record_file.hpp"
#include "storage/backend.hpp"

namespace headrace::dataset {

/// Throws unless something tells where the file's documents begin: `options.end_token`, the shard
/// itself, or the Megatron index that `layout` names, which then joins `shared`. The file must
/// outlive the result.
FindDocuments document_finder(const RecordFile& file, const format::RawLayout& layout,
                              const DatasetOptions& options, storage::Backend& storage,
                              const std::shared_ptr<storage::SecondRead>& shared);

}  // namespace headrace::dataset
