// Making a new model the one that its folder loads as.
//
// A folder's entry file is the first of `entry_names` that it holds. An earlier name shadows a
// later one, and a plain file shadows its packed form.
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

/// Removes the files durably, one after the other.
void retire(const std::vector<std::filesystem::path>& files, const Runtime& runtime);

/// Reports the files beside `saved` that Headrace or another loader may take in its place.
void report_rivals(const std::filesystem::path& saved, const WriteContext& context);

}  // namespace headrace
