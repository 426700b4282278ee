// Making a new model the one that its folder loads as.
//
// A folder's entry file is the first of `entry_names` that it holds. An earlier name shadows a
// later one, and a plain file shadows its packed form. Under any other name, a file is shadowed by
// the index of the same name.
#pragma once

#include <filesystem>
#include <vector>

#include "writer.hpp"

namespace headrace {

/// The existing files that a loader of the folder would take in place of `saved`, in the order in
/// which they must be removed. A plain file is left out if `saved` is the packed form of the same
/// checksummed tensors. `saved` must exist.
std::vector<std::filesystem::path> files_shadowing(const std::filesystem::path& saved,
                                                   const Runtime& runtime);

/// Whether the writing of one file, `saved`, replaces the model that `shadowing` belongs to. A file
/// with a name of its own, such as "model.hrpack", replaces no other.
bool replaces_model(const std::filesystem::path& saved, const std::filesystem::path& shadowing);

/// Whether the index names a shard of this name.
bool lists_shard(const std::filesystem::path& index, const std::string& shard,
                 const Runtime& runtime);

/// Removes the files durably, one after the other.
void retire(const std::vector<std::filesystem::path>& files, const Runtime& runtime);

/// Reports the files beside `saved` that Headrace or another loader may take in its place.
void report_rivals(const std::filesystem::path& saved, const WriteContext& context);

}  // namespace headrace
