// Making a newly written model the one that its folder loads as.
//
// A folder's entry file is the first of `entry_names` (model/folder.hpp) that it holds. So an
// earlier name shadows a later one. A plain file also shadows its packed form. A file of any other
// name is shadowed by the index of that name.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/writer.hpp"

namespace headrace::checkpoint {

/// The existing files that a loader of the folder would take in place of `saved`, in the order in
/// which they must be removed. A plain file is left out if `saved` is the packed form of the same
/// checksummed tensors. `saved` must exist.
std::vector<storage::Location> files_shadowing(const storage::Location& saved,
                                               storage::Backend& storage);

/// Whether writing the one file `saved` replaces the model that `shadowing` belongs to. A file with
/// a name of its own, such as "model.hrpack", replaces no other.
bool replaces_model(const storage::Location& saved, const storage::Location& shadowing);

/// Whether the index names a shard of this name.
bool lists_shard(const storage::Location& index, const std::string& shard,
                 storage::Backend& storage);

/// Removes the files in order, and makes each removal durable before the next.
void remove_durably(const std::vector<storage::Location>& files, storage::Backend& storage);

/// Makes a committed file the model that its folder loads as, if the file's name says that it is:
/// removes what it replaces and any marker of an unfinished copy, and reports what still shadows
/// it.
void make_entry_file(const storage::Location& saved, const WriteContext& context);

/// Reports the files beside `saved` that Headrace or another loader may take in its place.
void report_shadowing_files(const storage::Location& saved, const WriteContext& context);

}  // namespace headrace::checkpoint
